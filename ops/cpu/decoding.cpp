// The CPU kernels of a decoding step.
#define KERNELS "decoding.h"
#include "each_instruction_set.h"

namespace lockstep {

void run_on_cpu(const Attention& problem, int threads, int set) { dispatch(problem, threads, set); }

void run_on_cpu(const Linear& problem, int threads, int set) { dispatch(problem, threads, set); }

void run_on_cpu(const Sequence& problem, int threads, int set) {
  for (const auto& call : problem.calls) std::visit([&](const auto& each) { run_on_cpu(each, threads, set); }, call);
}

}  // namespace lockstep
