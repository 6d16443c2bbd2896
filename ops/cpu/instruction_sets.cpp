// Which of the instruction sets in each_instruction_set.h this processor has.
#include "../problems.h"

namespace lockstep {
namespace {

std::vector<std::string> detect() {
  std::vector<std::string> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    found.push_back("avx512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back("avx2");
#endif
  found.push_back("baseline");
  return found;
}

}  // namespace

const std::vector<std::string>& instruction_sets() {
  static const auto names = detect();
  return names;
}

}  // namespace lockstep
