// Products of bfloat16 numbers, two to a word, with float32 sums: AVX512-BF16, Arm's BFDOT, or a stand-in for tests.
#include "maths.h"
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
  Bundle<float, 1> wide;
  wide.part[0] = x;
  wide = round_bfloat16(wide);
  Halves halves;
  for (Size i = 0; i < kLanes<float>; ++i) halves[i] = Bfloat16::encode(wide.part[0][i]);
  return halves;
#endif
}

FUNCRNN_INLINE Words narrowed_bits(const float* source) {
  uint16_t halves[kLanes<float>];
  Halves rounded = narrowed(load(source));
  __builtin_memcpy(halves, &rounded, sizeof(halves));
  return stored_bits(halves);
}

struct Pairs : InWords {
  static constexpr Type kStored = Type::kBfloat16;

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

void narrow_rows(const View* views, const Operand* operands, Range rows, Size width) {
  const View to = operands[0].in(views), from = operands[1].in(views);
  for (Size row = rows.begin; row < rows.end; ++row)
    write_words<2>(reinterpret_cast<const float*>(from.row(row)), width, to.row(row), narrowed);
}

}  // namespace

extern const ProductKernels FUNCRNN_SET;
const ProductKernels FUNCRNN_SET = {Pairs::kStored,
                                    2,
                                    kPanelBytes,
                                    multiply<Pairs>,
                                    pack_words<uint16_t, 2, 0, stored_bits>,
                                    pack_words_transposed<2, 0>,
                                    pack_words<float, 2, 0, narrowed_bits>,
                                    nullptr,
                                    nullptr,
                                    narrow_rows,
                                    0};

}  // namespace funcrnn
