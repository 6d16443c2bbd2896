// Large fp32 products, which only a processor with a matrix unit makes faster than torch's libraries do.
#include "targets.h"

namespace lockstep {

#ifdef LOCKSTEP_AMX
BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma,amx-tile,amx-bf16")
namespace {
constexpr int WIDTH = 16;
#include "vectors.h"
// The order matters.
#include "matmul.h"
}
END_TARGET
#endif

void run_on_cpu(const Matmul& problem, int threads, int set) {
#ifdef LOCKSTEP_AMX
  if (instruction_sets().at(set) == "amx") return compute(problem, threads);
#endif
  throw std::invalid_argument("Matmul needs a processor with AMX");
}

}  // namespace lockstep
