// What the ops compute, as plain addresses and sizes. megatron/kernels checks them and keeps them alive.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

// Whether the compiler and the system can use Intel's matrix unit.
#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define LOCKSTEP_AMX
#endif

namespace lockstep {

using Index = std::int64_t;

enum class Dtype { float32, float16, bfloat16 };

// A tensor whose last dimension is contiguous. The strides of the others count elements.
struct Array {
  void* data = nullptr;
  Index strides[3] = {0, 0, 0};
};

#ifdef __CUDACC__
__host__ __device__
#endif
inline Index offset(const Array& array, Index i, Index j = 0, Index k = 0) {
  return i * array.strides[0] + j * array.strides[1] + k * array.strides[2];
}

// One new token for each row: rotate its query and key, append its key and value to the cache, and attend.
struct Attention {
  Dtype dtype;
  Index batch, heads, key_value_heads, size, capacity;
  Index turned;  // channel i < turned turns with channel i + turned
  Index window;  // the new token sees this many, itself included
  float scale;
  Array query, key, value, output;  // [batch, heads or K/V heads, size]
  Array keys, values;               // [capacity, batch, K/V heads, size]
  Array cos, sin;                   // fp32, [batch, turned]
  Array visible;                    // bytes, [batch, capacity]; without it, every key
  Array length;                     // one int64, read when the op runs: the tokens that the cache already holds
  Array partials;                   // CUDA only: fp32, [batch, heads, splits, size + 2]
  Index splits;
};

// What happens to a row before it is multiplied. A gated row is twice as long: the gate, and then up.
enum class Prologue { none, layernorm, rmsnorm, gelu, gelu_tanh, swiglu };

// output (+)= prologue(input) @ weight.T + bias, for a few rows.
struct Linear {
  Dtype dtype;
  Index rows, inputs, outputs;
  Array input, weight, bias, output;
  Prologue prologue;
  Array norm_weight, norm_bias;
  float epsilon;
  bool accumulates;
};

// output = input @ weight.T + bias, for many rows. The input is fp32, and the others are of `dtype`.
struct WidenedProduct {
  Dtype dtype;
  Index rows, inputs, outputs;
  Array input, weight, bias, output;
};

// Some calls of a decoding step, which run one after another.
struct Sequence {
  std::vector<std::variant<Attention, Linear>> calls;
};

// Attention of many queries under a mask, whose fields are those of megatron.kernels.Mask.
struct Flash {
  Dtype dtype;
  Index queries, keys, batch, heads, key_value_heads, size;
  float scale;
  bool causal;
  Index query_offset, window;
  Array query_segments, key_segments;  // int64, [batch, queries or keys]; without them, one document
  Array query, output;                 // [queries, batch, heads, size]
  Array key, value;                    // [keys, batch, K/V heads, size]
  Array lse;                           // fp32, [queries, batch, heads]
};

// Writes `output` and `lse`.
struct FlashForward : Flash {};

// Reads them, for all of a query's keys. The caller sums the keys' and values' gradients over the splits.
struct FlashBackward : Flash {
  Index splits;
  Array grad, grad_query;      // as `query`
  Array grad_key, grad_value;  // fp32, [splits x keys, batch, K/V heads, size]
};

// stream = hidden + update, and normed = its LayerNorm, or its RMSNorm if there is no bias.
struct NormForward {
  Dtype dtype;
  Index rows, width;
  float epsilon;
  Array hidden, update, stream, normed;  // [rows, width]; without an update, the stream is not written
  Array weight, bias;
  Array statistics;  // fp32, [rows, 2]: the mean, and the inverse of the deviation
};

// grad_hidden = the gradient through the norm + grad_stream, if there is one.
struct NormBackward {
  Dtype dtype;
  Index rows, width, parts;
  bool has_bias;
  Array stream, weight, statistics, grad_normed, grad_stream, grad_hidden;
  Array partial_sums;  // fp32, [parts, 2, width]: the weight's and the bias's gradients over each part of the rows
};

// output = silu(gate) x up, or with `grad` the gradient of `features`.
struct SwiGLU {
  Dtype dtype;
  Index rows, width;
  Array features;  // [rows, 2 x width]: the gate, and then up
  Array grad, output;
};

struct Rotary {
  Dtype dtype;
  Index tokens, batch, heads, size;
  Index turned;         // channel i < turned turns with channel i + turned
  float direction;      // 1, or -1 for the inverse
  Array input, output;  // [tokens, batch, heads, size]
  Array cos, sin;       // fp32, [tokens, batch, 1, turned]
};

// Writes `lse` and `target`. With `factors` it reads `lse` instead, and overwrites the logits with their gradient.
struct CrossEntropy {
  Dtype dtype;
  Index rows, columns;
  Index first_word, words;     // the words of the first columns; the other columns are padding
  Array logits;                // [rows, columns]
  Array labels;                // int64, [rows]
  Array lse, target, factors;  // fp32, [rows]
};

// output (+)= left @ right.T + bias, in fp32. One of each operand's two strides is 1.
struct Matmul {
  Index rows, columns, depth;
  Array left, right;  // [rows or columns, depth]
  Index left_depth_stride, right_depth_stride;
  Array bias, output;
  bool accumulates;  // not with a bias
};

// The instruction sets that this processor has, the widest first. `set` below indexes this list.
const std::vector<std::string>& instruction_sets();
void run_on_cpu(const NormForward& problem, int threads, int set);
void run_on_cpu(const NormBackward& problem, int threads, int set);
void run_on_cpu(const SwiGLU& problem, int threads, int set);
void run_on_cpu(const Rotary& problem, int threads, int set);
void run_on_cpu(const CrossEntropy& problem, int threads, int set);
void run_on_cpu(const Matmul& problem, int threads, int set);
void run_on_cpu(const FlashForward& problem, int threads, int set);
void run_on_cpu(const FlashBackward& problem, int threads, int set);
void run_on_cpu(const Attention& problem, int threads, int set);
void run_on_cpu(const Linear& problem, int threads, int set);
void run_on_cpu(const WidenedProduct& problem, int threads, int set);
void run_on_cpu(const Sequence& problem, int threads, int set);
void run_on_cuda(const Attention& problem, std::uintptr_t stream);

}  // namespace lockstep
