// The steps between a layer's matrix products, and the loss, on the CPU.
#define KERNELS "elementwise.h"
#include "each_instruction_set.h"

namespace lockstep {

void run_on_cpu(const NormForward& problem, int threads, int set) { dispatch(problem, threads, set); }

void run_on_cpu(const NormBackward& problem, int threads, int set) { dispatch(problem, threads, set); }

void run_on_cpu(const SwiGLU& problem, int threads, int set) { dispatch(problem, threads, set); }

void run_on_cpu(const Rotary& problem, int threads, int set) { dispatch(problem, threads, set); }

void run_on_cpu(const CrossEntropy& problem, int threads, int set) { dispatch(problem, threads, set); }

}  // namespace lockstep
