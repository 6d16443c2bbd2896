// Calls the `compute` of the kernels before it, for the type that the problem's tensors are stored in.

template <class Problem>
void run(const Problem& problem, int threads) {
  if (problem.dtype == Dtype::float32) compute<float>(problem, threads);
  if (problem.dtype == Dtype::float16) compute<Half>(problem, threads);
  if (problem.dtype == Dtype::bfloat16) compute<Brain>(problem, threads);
}
