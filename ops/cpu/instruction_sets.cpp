// Which of the instruction sets in each_instruction_set.h this processor has.
#include "../problems.h"

#ifdef LOCKSTEP_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace lockstep {
namespace {

#ifdef LOCKSTEP_AMX
// Linux saves the tile registers only for a process that has asked.
bool may_use_amx() {
  constexpr unsigned AMX_BF16_AND_TILE = 1 << 22 | 1 << 24;
  constexpr long REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (edx & AMX_BF16_AND_TILE) != AMX_BF16_AND_TILE) return false;
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

std::vector<std::string> detect() {
  std::vector<std::string> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
    found.push_back("avx512");
#ifdef LOCKSTEP_AMX
  if (!found.empty() && may_use_amx()) found.insert(found.begin(), "amx");
#endif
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
