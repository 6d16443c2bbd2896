// Large fp32 products: on the matrix unit, or with AVX-512 for shapes that torch's faster library would compile anew.
#include "targets.h"

namespace lockstep {

#ifdef LOCKSTEP_AMX
BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma,amx-tile,amx-bf16")
namespace {
namespace amx {
constexpr int WIDTH = 16;
#include "vectors.h"
// The order matters.
#include "matmul.h"
}
}
END_TARGET
#endif

#ifdef __x86_64__
BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma")
namespace {
namespace avx512 {
constexpr int WIDTH = 16;
#include "vectors.h"
// The order matters.
#include "vector_matmul.h"
}
}
END_TARGET
#endif

void run_on_cpu(const Matmul& problem, int threads, int set) {
#ifdef LOCKSTEP_AMX
  if (instruction_sets().at(set) == "amx") return amx::compute(problem, threads);
#endif
#ifdef __x86_64__
  if (instruction_sets().at(set) == "avx512") return avx512::compute(problem, threads);
#endif
  throw std::invalid_argument("Matmul needs a processor with AVX-512");
}

}  // namespace lockstep
