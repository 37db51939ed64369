// Chooses among the builds of kernels/ at run time.
#include <stdexcept>
#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#include "x86_features.h"
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace funcrnn {

extern const InstructionSet avx512, avx2, neon, portable, emulated512;
extern const ProductKernels avx512_pairs, avx512_quads, neon_pairs, neon_quads, emulated512_pairs, emulated512_quads;

namespace {

#if defined(__aarch64__) && defined(__APPLE__)
bool arm_has(Format format) {
  const char* name = format == kBfloat16Pairs ? "hw.optional.arm.FEAT_BF16" : "hw.optional.arm.FEAT_DotProd";
  int present = 0;
  size_t bytes = sizeof(present);
  return sysctlbyname(name, &present, &bytes, nullptr, 0) == 0 && present;
}
#elif defined(__aarch64__) && defined(__linux__)
// HWCAP2_BF16 and HWCAP_ASIMDDP, which older headers lack.
bool arm_has(Format format) {
  return format == kBfloat16Pairs ? getauxval(AT_HWCAP2) & 1 << 14 : getauxval(AT_HWCAP) & 1 << 20;
}
#elif defined(__aarch64__)
bool arm_has(Format) { return false; }
#endif

std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets;
  [[maybe_unused]] auto add_unit = [&](Format format, const ProductKernels& kernels, bool present = true) {
    if (present) sets.back().products[format] = &kernels;
  };
#ifdef FUNCRNN_HAS_avx512
  if (x86_features().avx512) {
    sets.push_back(avx512);
#ifdef FUNCRNN_HAS_avx512_quads
    add_unit(kInt8Quads, avx512_quads, x86_features().avx512_vnni);
#endif
#ifdef FUNCRNN_HAS_avx512_pairs
    add_unit(kBfloat16Pairs, avx512_pairs, x86_features().avx512_bf16);
#endif
  }
#endif
#ifdef FUNCRNN_HAS_avx2
  if (x86_features().avx2) {
    sets.push_back(avx2);
  }
#endif
#ifdef FUNCRNN_HAS_neon
  sets.push_back(neon);
#else
  sets.push_back(portable);
#endif
#ifdef FUNCRNN_HAS_neon_pairs
  add_unit(kBfloat16Pairs, neon_pairs, arm_has(kBfloat16Pairs));
#endif
#ifdef FUNCRNN_HAS_neon_quads
  add_unit(kInt8Quads, neon_quads, arm_has(kInt8Quads));
#endif
#ifdef FUNCRNN_HAS_emulated512
  sets.push_back(emulated512);
  add_unit(kBfloat16Pairs, emulated512_pairs);
  add_unit(kInt8Quads, emulated512_quads);
#endif
  return sets;
}

}  // namespace

const InstructionSet* instruction_set(Size i) {
  static const std::vector<InstructionSet> sets = supported();
  return i >= 0 && i < Size(sets.size()) ? &sets[i] : nullptr;
}

const ProductKernels& kernels_for(Size set, Size format) {
  const InstructionSet* found = instruction_set(set);
  if (!found || format < 0 || format >= kFormats || !found->products[format])
    throw std::runtime_error("it was compiled for a processor with other instructions");
  return *found->products[format];
}

}  // namespace funcrnn
