// megatron._ops. It includes no header of torch's, so it builds quickly and outlives an upgrade of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "problems.h"

namespace py = pybind11;
using namespace lockstep;

namespace {

// From None, or from anything with torch's data_ptr() and stride().
Array array(py::handle tensor) {
  Array result;
  if (tensor.is_none()) return result;
  result.data = reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<std::uintptr_t>());
  const auto strides = tensor.attr("stride")().cast<std::vector<Index>>();
  for (std::size_t i = 0; i + 1 < strides.size() && i < 3; ++i) result.strides[i] = strides[i];
  return result;
}

#define NUMBER(name) problem.name = fields[#name].cast<decltype(problem.name)>()
#define ARRAY(name) problem.name = array(fields[#name])

Attention attention(const py::kwargs& fields) {
  Attention problem;
  NUMBER(dtype), NUMBER(batch), NUMBER(heads), NUMBER(key_value_heads), NUMBER(size), NUMBER(capacity);
  NUMBER(turned), NUMBER(window), NUMBER(scale), NUMBER(splits);
  ARRAY(query), ARRAY(key), ARRAY(value), ARRAY(output), ARRAY(keys), ARRAY(values);
  ARRAY(cos), ARRAY(sin), ARRAY(visible), ARRAY(length), ARRAY(partials);
  return problem;
}

Linear linear(const py::kwargs& fields) {
  Linear problem;
  NUMBER(dtype), NUMBER(rows), NUMBER(inputs), NUMBER(outputs), NUMBER(prologue), NUMBER(epsilon), NUMBER(accumulates);
  ARRAY(input), ARRAY(weight), ARRAY(bias), ARRAY(output), ARRAY(norm_weight), ARRAY(norm_bias);
  return problem;
}

WidenedProduct widened_product(const py::kwargs& fields) {
  WidenedProduct problem;
  NUMBER(dtype), NUMBER(rows), NUMBER(inputs), NUMBER(outputs);
  ARRAY(input), ARRAY(weight), ARRAY(bias), ARRAY(output);
  return problem;
}

Sequence sequence(const py::kwargs& fields) { return {fields["calls"].cast<decltype(Sequence::calls)>()}; }

template <class Problem>
Problem flash(const py::kwargs& fields) {
  Problem problem;
  NUMBER(dtype), NUMBER(queries), NUMBER(keys), NUMBER(batch), NUMBER(heads), NUMBER(key_value_heads), NUMBER(size);
  NUMBER(scale), NUMBER(causal), NUMBER(query_offset), NUMBER(window);
  ARRAY(query_segments), ARRAY(key_segments), ARRAY(query), ARRAY(key), ARRAY(value), ARRAY(output), ARRAY(lse);
  return problem;
}

FlashBackward flash_backward(const py::kwargs& fields) {
  auto problem = flash<FlashBackward>(fields);
  NUMBER(splits), ARRAY(grad), ARRAY(grad_query), ARRAY(grad_key), ARRAY(grad_value);
  return problem;
}

NormForward norm_forward(const py::kwargs& fields) {
  NormForward problem;
  NUMBER(dtype), NUMBER(rows), NUMBER(width), NUMBER(epsilon);
  ARRAY(hidden), ARRAY(update), ARRAY(stream), ARRAY(normed), ARRAY(weight), ARRAY(bias), ARRAY(statistics);
  return problem;
}

NormBackward norm_backward(const py::kwargs& fields) {
  NormBackward problem;
  NUMBER(dtype), NUMBER(rows), NUMBER(width), NUMBER(parts), NUMBER(has_bias);
  ARRAY(stream), ARRAY(weight), ARRAY(statistics);
  ARRAY(grad_normed), ARRAY(grad_stream), ARRAY(grad_hidden), ARRAY(partial_sums);
  return problem;
}

SwiGLU swiglu(const py::kwargs& fields) {
  SwiGLU problem;
  NUMBER(dtype), NUMBER(rows), NUMBER(width);
  ARRAY(features), ARRAY(grad), ARRAY(output);
  return problem;
}

Rotary rotary(const py::kwargs& fields) {
  Rotary problem;
  NUMBER(dtype), NUMBER(tokens), NUMBER(batch), NUMBER(heads), NUMBER(size), NUMBER(turned), NUMBER(direction);
  ARRAY(input), ARRAY(output), ARRAY(cos), ARRAY(sin);
  return problem;
}

CrossEntropy cross_entropy(const py::kwargs& fields) {
  CrossEntropy problem;
  NUMBER(dtype), NUMBER(rows), NUMBER(columns), NUMBER(first_word), NUMBER(words);
  ARRAY(logits), ARRAY(labels), ARRAY(lse), ARRAY(target), ARRAY(factors);
  return problem;
}

Matmul matmul(const py::kwargs& fields) {
  Matmul problem;
  NUMBER(rows), NUMBER(columns), NUMBER(depth), NUMBER(accumulates);
  NUMBER(left_depth_stride), NUMBER(right_depth_stride);
  ARRAY(left), ARRAY(right), ARRAY(bias), ARRAY(output);
  return problem;
}

// A class that `read` builds from keyword arguments, and whose `run_on_cpu` takes the threads and the instruction set.
template <class Problem>
py::class_<Problem> bind(py::module_& module, const char* name, Problem (*read)(const py::kwargs&)) {
  void (*run)(const Problem&, int, int) = &run_on_cpu;
  return py::class_<Problem>(module, name, py::module_local())
      .def(py::init(read))
      .def("run_on_cpu", run, py::call_guard<py::gil_scoped_release>());
}

}  // namespace

PYBIND11_MODULE(_ops, module) {
  py::enum_<Dtype>(module, "Dtype", py::module_local())
      .value("float32", Dtype::float32)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16);
  py::enum_<Prologue>(module, "Prologue", py::module_local())
      .value("none", Prologue::none)
      .value("layernorm", Prologue::layernorm)
      .value("rmsnorm", Prologue::rmsnorm)
      .value("gelu", Prologue::gelu)
      .value("gelu_tanh", Prologue::gelu_tanh)
      .value("swiglu", Prologue::swiglu);

  module.def("instruction_sets", &instruction_sets);
  bind(module, "NormForward", &norm_forward);
  bind(module, "NormBackward", &norm_backward);
  bind(module, "SwiGLU", &swiglu);
  bind(module, "Rotary", &rotary);
  bind(module, "CrossEntropy", &cross_entropy);
  bind(module, "Matmul", &matmul);
  bind(module, "FlashForward", &flash<FlashForward>);
  bind(module, "FlashBackward", &flash_backward);
  bind(module, "Linear", &linear);
  bind(module, "WidenedProduct", &widened_product);
  bind(module, "Sequence", &sequence);
  [[maybe_unused]] auto decode_attention = bind(module, "Attention", &attention);
#ifdef LOCKSTEP_CUDA
  decode_attention.def("run_on_cuda", &run_on_cuda, py::call_guard<py::gil_scoped_release>());
#endif
}
