// Decode attention in two launches: blocks attend to stretches of the keys, and then their results are merged.
// Neither reads anything on the host, so both replay in a CUDA graph as the cache grows.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <stdexcept>

#include "../problems.h"

namespace lockstep {
namespace {

constexpr int THREADS = 128;
constexpr int CHANNELS = 8;  // of a head, for each thread; the head size is a multiple of it
constexpr int QUERIES = 4;   // heads of one group that a block serves from one reading of the keys

template <class T>
struct alignas(16) Packet {
  T channels[CHANNELS];
};

template <class T>
__device__ T* at(const Array& array, Index i = 0, Index j = 0, Index k = 0) {
  return static_cast<T*>(array.data) + offset(array, i, j, k);
}

template <class T>
__device__ Packet<T> rotated(const T* head, int first, const Attention& p, Index row) {
  Packet<T> result;
  for (int c = 0; c < CHANNELS; ++c) {
    const int channel = first + c;
    result.channels[c] = head[channel];
    if (channel >= 2 * p.turned) continue;
    const bool is_first = channel < p.turned;
    const int pair = is_first ? channel : channel - p.turned;
    const float other = is_first ? -float(head[channel + p.turned]) : float(head[pair]);
    result.channels[c] = T(float(head[channel]) * at<float>(p.cos, row)[pair] + other * at<float>(p.sin, row)[pair]);
  }
  return result;
}

__device__ float rescaling(float peak, float new_peak) { return peak == new_peak ? 1.f : __expf(peak - new_peak); }

// A team of LANES threads takes one key at a time. The grid is (row, K/V head x some of its queries, stretch).
template <class T, int LANES>
__global__ void __launch_bounds__(THREADS) attend(const Attention p) {
  constexpr int TEAMS = THREADS / LANES;
  const int team = threadIdx.x / LANES, channel = threadIdx.x % LANES * CHANNELS;
  const bool has_channels = channel < p.size;
  const int group = p.heads / p.key_value_heads, blocks = (group + QUERIES - 1) / QUERIES;
  const int head = blockIdx.y / blocks, member = blockIdx.y % blocks * QUERIES;
  const int queries = group - member < QUERIES ? group - member : QUERIES;
  const Index row = blockIdx.x, split = blockIdx.z, length = *at<Index>(p.length);
  if (length < 0 || length >= p.capacity) __trap();
  const Index first = length + 1 > p.window ? length + 1 - p.window : 0, count = length + 1 - first;
  const Index start = first + count * split / p.splits, stop = first + count * (split + 1) / p.splits;

  float query[QUERIES][CHANNELS] = {}, weighted[QUERIES][CHANNELS] = {}, totals[QUERIES] = {}, peaks[QUERIES];
#pragma unroll
  for (int q = 0; q < QUERIES; ++q) {
    peaks[q] = -INFINITY;
    if (q >= queries || !has_channels) continue;
    const Packet<T> turned = rotated(at<T>(p.query, row, head * group + member + q), channel, p, row);
    for (int c = 0; c < CHANNELS; ++c) query[q][c] = float(turned.channels[c]) * p.scale;
  }

  // All threads go round equally often, because a shuffle needs its whole warp.
  for (Index next = start; next < stop; next += TEAMS) {
    const Index token = next + team;
    const bool is_seen = token < stop && (!p.visible.data || at<std::uint8_t>(p.visible, row)[token]);
    auto* cached_key = reinterpret_cast<Packet<T>*>(at<T>(p.keys, token, row, head) + channel);
    auto* cached_value = reinterpret_cast<Packet<T>*>(at<T>(p.values, token, row, head) + channel);
    Packet<T> key = {}, value = {};
    if (has_channels && token == length && token < stop) {
      // Every block of the group makes the new key for itself, so none waits for the one that stores it.
      key = rotated(at<T>(p.key, row, head), channel, p, row);
      for (int c = 0; c < CHANNELS; ++c) value.channels[c] = at<T>(p.value, row, head)[channel + c];
      if (member == 0) *cached_key = key, *cached_value = value;
    } else if (has_channels && is_seen) {
      key = *cached_key, value = *cached_value;
    }
#pragma unroll
    for (int q = 0; q < QUERIES; ++q) {
      if (q >= queries) continue;
      float score = 0;
      for (int c = 0; c < CHANNELS; ++c) score += query[q][c] * float(key.channels[c]);
      for (int apart = LANES / 2; apart; apart /= 2) score += __shfl_xor_sync(0xffffffff, score, apart);
      if (!is_seen) continue;
      const float peak = fmaxf(peaks[q], score), kept = rescaling(peaks[q], peak), weight = __expf(score - peak);
      peaks[q] = peak, totals[q] = totals[q] * kept + weight;
      for (int c = 0; c < CHANNELS; ++c) weighted[q][c] = weighted[q][c] * kept + weight * float(value.channels[c]);
    }
  }

  // A partial result is the weighted sum of the values, then the total weight, then the peak that both are relative to.
  __shared__ float parts[QUERIES][TEAMS][LANES * CHANNELS + 2];
#pragma unroll
  for (int q = 0; q < QUERIES; ++q) {
    for (int c = 0; c < CHANNELS && has_channels; ++c) parts[q][team][channel + c] = weighted[q][c];
    if (channel == 0) parts[q][team][p.size] = totals[q], parts[q][team][p.size + 1] = peaks[q];
  }
  __syncthreads();
  for (int q = 0; q < queries; ++q) {
    float peak = -INFINITY;
    for (int t = 0; t < TEAMS; ++t) peak = fmaxf(peak, parts[q][t][p.size + 1]);
    float* partial = at<float>(p.partials, row, head * group + member + q, split);
    for (int i = threadIdx.x; i <= p.size; i += THREADS) {
      float total = 0;
      for (int t = 0; t < TEAMS; ++t) total += parts[q][t][i] * rescaling(parts[q][t][p.size + 1], peak);
      partial[i] = total;
    }
    if (threadIdx.x == 0) partial[p.size + 1] = peak;
  }
}

// The grid is (row, head).
template <class T>
__global__ void __launch_bounds__(THREADS) merge(const Attention p) {
  float peak = -INFINITY;
  for (Index split = 0; split < p.splits; ++split)
    peak = fmaxf(peak, at<float>(p.partials, blockIdx.x, blockIdx.y, split)[p.size + 1]);
  for (int i = threadIdx.x; i < p.size; i += THREADS) {
    float weighted = 0, total = 0;
    for (Index split = 0; split < p.splits; ++split) {
      const float* partial = at<float>(p.partials, blockIdx.x, blockIdx.y, split);
      const float factor = rescaling(partial[p.size + 1], peak);
      weighted += factor * partial[i], total += factor * partial[p.size];
    }
    at<T>(p.output, blockIdx.x, blockIdx.y)[i] = T(total == 0 ? 0.f : weighted / total);
  }
}

void launch(void (*kernel)(Attention), dim3 grid, Attention problem, cudaStream_t stream) {
  void* arguments[] = {&problem};
  const cudaError_t error = cudaLaunchKernel(kernel, grid, dim3(THREADS), arguments, 0, stream);
  if (error != cudaSuccess) throw std::runtime_error(std::string("decode attention: ") + cudaGetErrorString(error));
}

template <class T>
void compute(const Attention& p, cudaStream_t stream) {
  const Index blocks = (p.heads / p.key_value_heads + QUERIES - 1) / QUERIES;
  const auto kernel = p.size <= 64 ? &attend<T, 8> : p.size <= 128 ? &attend<T, 16> : &attend<T, 32>;
  launch(kernel, dim3(p.batch, p.key_value_heads * blocks, p.splits), p, stream);
  launch(merge<T>, dim3(p.batch, p.heads), p, stream);
}

}  // namespace

void run_on_cuda(const Attention& problem, std::uintptr_t handle) {
  const auto stream = reinterpret_cast<cudaStream_t>(handle);
  if (problem.dtype == Dtype::float32) compute<float>(problem, stream);
  if (problem.dtype == Dtype::float16) compute<__half>(problem, stream);
  if (problem.dtype == Dtype::bfloat16) compute<__nv_bfloat16>(problem, stream);
}

}  // namespace lockstep
