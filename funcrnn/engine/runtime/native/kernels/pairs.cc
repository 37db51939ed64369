// Products of bfloat16 numbers, two to a word, with float32 sums: AVX512-BF16, Arm's BFDOT, or a stand-in for tests.
#include "words.h"

namespace funcrnn {
namespace {

typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));

// To the nearest bfloat16.
FUNCRNN_INLINE Halves narrowed(Register<float> x) {
#if defined(FUNCRNN_AVX512)
  return (Halves)_mm512_cvtneps_pbh(x);
#elif defined(FUNCRNN_NEON)
  return (Halves)vreinterpret_u16_bf16(vcvt_bf16_f32(x));
#else
  const Words bits = (Words)x, to_even = bits + 0x7fff + (bits >> 16 & 1), quiet_nan = bits | 0x400000;
  return __builtin_convertvector((x == x ? to_even : quiet_nan) >> 16, Halves);
#endif
}

FUNCRNN_INLINE Words narrowed_bits(const float* source) {
  uint16_t halves[kLanes<float>];
  Halves rounded = narrowed(load(source));
  __builtin_memcpy(halves, &rounded, sizeof(halves));
  return stored_bits(halves);
}

struct Pairs : InWords {
  static constexpr bool kHasScales = false;

  static FUNCRNN_INLINE Words start(const char*, const Term&) { return Words{}; }
  static FUNCRNN_INLINE Register<float> real(Words sums, const char*, const Term&) { return (Register<float>)sums; }

  static FUNCRNN_INLINE Words add_product(Words a, Words b, Words sums) {
#if defined(FUNCRNN_AVX512)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // With the intrinsic, GCC 12 copies each sum twice.
    return sums;
#elif defined(FUNCRNN_NEON)
    return (Words)vbfdotq_f32((float32x4_t)sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
#else
    using Reals = Register<float>;
    return (Words)((Reals)sums + (Reals)(a << 16) * (Reals)(b << 16) + (Reals)(a >> 16 << 16) * (Reals)(b >> 16 << 16));
#endif
  }
};

Size narrow(const float* row, Size depth, char* words, Size, float*) {
  write_words<2>(row, depth, words, narrowed);
  return 1;
}

}  // namespace

extern const ProductKernels FUNCRNN_SET;
const ProductKernels FUNCRNN_SET = {sizeof(float),
                                    sizeof(uint16_t),
                                    2,
                                    kPanelBytes,
                                    multiply<Pairs>,
                                    pack_words<uint16_t, 2, 0, stored_bits>,
                                    pack_words_transposed<2, 0>,
                                    pack_words<float, 2, 0, narrowed_bits>,
                                    nullptr,
                                    nullptr,
                                    narrow,
                                    1,
                                    0};

}  // namespace funcrnn
