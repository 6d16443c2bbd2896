#pragma once

#include <cstdint>
#include <cstring>

struct __nv_bfloat16 {
  std::uint16_t top;
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {
    std::uint32_t bits;
    std::memcpy(&bits, &value, 4);
    top = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  explicit operator float() const {
    const std::uint32_t bits = std::uint32_t(top) << 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
  }
};
