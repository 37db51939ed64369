// Which instructions an x86 processor has. Under Zig, __builtin_cpu_supports links, but always says no.
#pragma once

#include <cpuid.h>

namespace funcrnn {

struct X86Features {
  bool avx2;    // With FMA and F16C.
  bool avx512;  // F, DQ, BW and VL.
  bool avx512_vnni, avx512_bf16;
};

// The bits are those of CPUID and XGETBV in Intel's manual.
inline X86Features x86_features() {
  struct Leaf {
    unsigned a, b, c, d;
  };
  auto read = [](unsigned number, unsigned part) {
    Leaf leaf = {};
    __get_cpuid_count(number, part, &leaf.a, &leaf.b, &leaf.c, &leaf.d);
    return leaf;
  };
  auto has_all = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  const Leaf basic = read(1, 0), extended = read(7, 0), later = extended.a >= 1 ? read(7, 1) : Leaf{};

  // Wide registers are of use only if the system saves them when it switches threads.
  constexpr unsigned kHasXgetbv = 1 << 27, kSavesAvx = 0x06, kSavesAvx512 = 0xe6;
  unsigned saved = 0;
  if (has_all(basic.c, kHasXgetbv)) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");

  constexpr unsigned kFma = 1 << 12, kF16c = 1 << 29, kAvx2 = 1 << 5, kVnni = 1 << 11, kBf16 = 1 << 5;
  constexpr unsigned kF = 1 << 16, kDq = 1 << 17, kBw = 1 << 30, kVl = 1u << 31;
  X86Features has;
  has.avx2 = has_all(saved, kSavesAvx) && has_all(basic.c, kFma | kF16c) && has_all(extended.b, kAvx2);
  has.avx512 = has.avx2 && has_all(saved, kSavesAvx512) && has_all(extended.b, kF | kDq | kBw | kVl);
  has.avx512_vnni = has.avx512 && has_all(extended.c, kVnni);
  has.avx512_bf16 = has.avx512 && has_all(later.a, kBf16);
  return has;
}

}  // namespace funcrnn
