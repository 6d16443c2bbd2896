// As much of CUDA as ops/cuda uses, for a host compiler. A block's threads take turns at each barrier and shuffle.
// It checks a kernel's arithmetic and indexing, not its behaviour on a GPU.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#define __expf std::exp
#define __trap std::abort

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
enum cudaError_t { cudaSuccess };
using cudaStream_t = void*;
inline const char* cudaGetErrorString(cudaError_t) { return ""; }

inline dim3 threadIdx, blockIdx;

namespace block {
inline ucontext_t scheduler, threads[1024];
inline float lanes[1024];
inline std::function<void()> body;
inline unsigned running;
}  // namespace block

inline void __syncthreads() { swapcontext(&block::threads[threadIdx.x], &block::scheduler); }

inline float __shfl_xor_sync(unsigned, float value, int apart) {
  block::lanes[threadIdx.x] = value;
  __syncthreads();
  value = block::lanes[threadIdx.x ^ apart];
  __syncthreads();
  return value;
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 size, void** arguments, int, cudaStream_t) {
  using namespace block;
  constexpr int STACK = 1 << 15;
  std::vector<char> stacks(size.x * STACK);
  body = [&] { kernel(*static_cast<Argument*>(arguments[0])), --running; };
  for (unsigned index = 0; index < grid.x * grid.y * grid.z; ++index) {
    blockIdx = {index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y};
    for (unsigned thread = 0; thread < size.x; ++thread) {
      getcontext(&threads[thread]);
      threads[thread].uc_stack = {&stacks[thread * STACK], 0, STACK};
      threads[thread].uc_link = &scheduler;
      makecontext(&threads[thread], +[] { body(); }, 0);
    }
    for (running = size.x; running;) {
      if (running != size.x) std::abort();  // some threads have left while others wait for them
      for (threadIdx.x = 0; threadIdx.x < size.x; ++threadIdx.x) swapcontext(&scheduler, &threads[threadIdx.x]);
    }
  }
  return cudaSuccess;
}
