// Compiles the header that KERNELS names once for each width of vector, and chooses between the copies at run time.
// The header defines `compute<T>(problem, threads)`.
//
// The system's headers come first, so that none of their inline functions is compiled for a wide instruction set.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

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
#include "vectors.h"
#include KERNELS
#include "each_dtype.h"
}
END_TARGET

BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr int WIDTH = 8;
#include "vectors.h"
#include KERNELS
#include "each_dtype.h"
}
END_TARGET
#endif

namespace baseline {
constexpr int WIDTH = 4;
#include "vectors.h"
#include KERNELS
#include "each_dtype.h"
}

// `set` indexes `instruction_sets()`.
template <class Problem>
void dispatch(const Problem& problem, int threads, int set) {
#ifdef __x86_64__
  const std::string& name = instruction_sets().at(set);
  if (name == "avx512") return avx512::run(problem, threads);
  if (name == "avx2") return avx2::run(problem, threads);
#endif
  baseline::run(problem, threads);
}

}  // namespace
}  // namespace lockstep
