// Compiles the header that KERNELS names once for each width of vector, and chooses between the copies at run time.
// The header defines `compute<T>(problem, threads)`. With USES_PRODUCTS, there is one more copy for the matrix unit.
#include "targets.h"

namespace lockstep {
namespace {

#if defined(USES_PRODUCTS) && defined(LOCKSTEP_AMX)
#define PRODUCTS "tile_products.h"
BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma,amx-tile,amx-bf16")
namespace amx {
constexpr int WIDTH = 16;
#include "vectors.h"
#include KERNELS
#include "each_dtype.h"
}
END_TARGET
#undef PRODUCTS
#endif
#define PRODUCTS "vector_products.h"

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
#if defined(USES_PRODUCTS) && defined(LOCKSTEP_AMX)
  if (name == "amx") return amx::run(problem, threads);
#endif
  if (name == "amx" || name == "avx512") return avx512::run(problem, threads);
  if (name == "avx2") return avx2::run(problem, threads);
#endif
  baseline::run(problem, threads);
}

}  // namespace
}  // namespace lockstep
