// Many rows times a half-precision matrix, for processors that cannot multiply in half precision.
#define KERNELS "widened_product.h"
#include "each_instruction_set.h"

namespace lockstep {

void run_on_cpu(const WidenedProduct& problem, int threads, int set) { dispatch(problem, threads, set); }

}  // namespace lockstep
