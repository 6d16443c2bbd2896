// The CPU kernels, compiled once for each width of vector, and the choice between them at run time.
//
// The system's headers come first, so that none of their inline functions is compiled for a wide instruction set.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "../problems.h"

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(name) PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(name) PRAGMA(GCC push_options) PRAGMA(GCC target(name))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

namespace lockstep {
namespace {

#ifdef __x86_64__
BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma")
namespace avx512 {
constexpr int WIDTH = 16;
#include "kernels.h"
}
END_TARGET

BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr int WIDTH = 8;
#include "kernels.h"
}
END_TARGET
#endif

namespace baseline {
constexpr int WIDTH = 4;
#include "kernels.h"
}

struct Kernels {
  const char* name;
  void (*attention)(const Attention&, int);
  void (*linear)(const Linear&, int);
};

std::vector<Kernels> detect() {
  std::vector<Kernels> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    found.push_back({"avx512", avx512::run, avx512::run});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", avx2::run, avx2::run});
#endif
  found.push_back({"baseline", baseline::run, baseline::run});
  return found;
}

const std::vector<Kernels>& usable() {
  static const auto kernels = detect();
  return kernels;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& kernels : usable()) names.push_back(kernels.name);
  return names;
}

void run_on_cpu(const Attention& problem, int threads, int set) { usable().at(set).attention(problem, threads); }

void run_on_cpu(const Linear& problem, int threads, int set) { usable().at(set).linear(problem, threads); }

}  // namespace lockstep
