// Attention over many queries on the CPU, forward and backward.
#define USES_PRODUCTS
#define KERNELS "flash.h"
#include "each_instruction_set.h"

namespace lockstep {
namespace {

// The matrix unit works on 32 channels at a time, and would pad a smaller head with zeros.
int set_for(const Flash& problem, int set) {
  return instruction_sets().at(set) == "amx" && problem.size < 32 ? set + 1 : set;
}

}  // namespace

void run_on_cpu(const FlashForward& problem, int threads, int set) {
  dispatch(problem, threads, set_for(problem, set));
}

void run_on_cpu(const FlashBackward& problem, int threads, int set) {
  dispatch(problem, threads, set_for(problem, set));
}

}  // namespace lockstep
