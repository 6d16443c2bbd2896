// Attention over many queries on the CPU, forward and backward.
#define USES_PRODUCTS
#define KERNELS "flash.h"
#include "each_instruction_set.h"

namespace lockstep {

void run_on_cpu(const FlashForward& problem, int threads, int set) { dispatch(problem, threads, set); }

void run_on_cpu(const FlashBackward& problem, int threads, int set) { dispatch(problem, threads, set); }

}  // namespace lockstep
