// Chooses among the builds of kernels/ at run time.
#include <vector>

#include "kernels.h"

namespace funcrnn {

extern const InstructionSet avx512, avx2, neon, portable, emulated512;

namespace {

std::vector<const InstructionSet*> supported() {
  std::vector<const InstructionSet*> sets;
#ifdef FUNCRNN_HAS_avx512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw")) {
    sets.push_back(&avx512);
  }
#endif
#ifdef FUNCRNN_HAS_avx2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2);
#endif
#ifdef FUNCRNN_HAS_neon
  sets.push_back(&neon);
#else
  sets.push_back(&portable);
#endif
#ifdef FUNCRNN_HAS_emulated512
  sets.push_back(&emulated512);
#endif
  return sets;
}

}  // namespace

const InstructionSet* instruction_set(Size i) {
  static const std::vector<const InstructionSet*> sets = supported();
  return i >= 0 && i < Size(sets.size()) ? sets[i] : nullptr;
}

}  // namespace funcrnn
