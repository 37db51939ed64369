// Products of 8-bit integers, four to a word, with exact 32-bit sums: AVX512-VNNI, AVX2, Arm's SDOT, or a stand-in for
// tests. All give the same bits. Each row of the left factor is rounded to -127 ... 127, with a scale of its own.
#include "rowwise.h"
#include "words.h"

namespace funcrnn {
namespace {

// VNNI takes one factor unsigned. That is the matrix plus 128, so each sum starts at -128 times the sum of its row.
#if defined(FUNCRNN_AVX2) || defined(FUNCRNN_NEON)
constexpr uint32_t kFlipped = 0;
#else
constexpr uint32_t kFlipped = 0x80808080;
#endif

struct Quads : InWords {
  static constexpr Type kStored = Type::kInt8;

  static FUNCRNN_INLINE QuadsTrailer trailer(const char* row, const Term& term) {
    QuadsTrailer read;
    __builtin_memcpy(&read, row + term.depth * sizeof(Word), sizeof(read));
    return read;
  }

  static FUNCRNN_INLINE Words start(const char* row, const Term& term) {
    return Words{} + uint32_t(kFlipped ? trailer(row, term).offset : 0);
  }

  static FUNCRNN_INLINE Register<float> real(Words sums, const char* row, const Term& term) {
    return __builtin_convertvector((Integers)sums, Register<float>) * trailer(row, term).scale;
  }

  static FUNCRNN_INLINE Words add_product(Words a, Words b, Words sums) {
#if defined(FUNCRNN_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a));  // With the intrinsic, GCC 12 copies each sum twice.
#elif defined(FUNCRNN_AVX2)
    // With the matrix's signs moved to the row, a sum of two products is at most 2 * 128 * 127, and cannot saturate.
    __m256i twos = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)b), _mm256_sign_epi8((__m256i)a, (__m256i)b));
    sums += (Words)_mm256_madd_epi16(twos, _mm256_set1_epi16(1));
    keep_rounded(sums);  // Or the compiler reorders the additions, and runs out of registers.
#elif defined(FUNCRNN_NEON)
    sums = (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b);
#else
    for (int shift = 0; shift < 32; shift += 8) sums += (Words)((Integers)(a << shift) >> 24) * (b << shift >> 24);
#endif
    return sums;
  }
};

typedef int8_t Bytes __attribute__((vector_size(kLanes<float>)));

FUNCRNN_INLINE Bytes low_bytes(Integers x) {
#if defined(FUNCRNN_AVX512)
  return (Bytes)_mm512_cvtepi32_epi8((__m512i)x);
#elif defined(FUNCRNN_AVX2)
  __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  return same_bits<Bytes>(_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

template <class Combine, int kDistance = kLanes<float> / 2>
FUNCRNN_INLINE Words across_lanes(Words x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x;
  } else {
    Words other = (Words)exchanged<float, kDistance>((Register<float>)x);
    return across_lanes<Combine, kDistance / 2>(combine(x, other), combine);
  }
}

// Magnitudes are compared by their bits, so that NaN is the largest.
FUNCRNN_INLINE float largest_magnitude(const float* row, Size width) {
  auto larger = [](Words a, Words b) FUNCRNN_LAMBDA { return a > b ? a : b; };
  Words largest = {};
  Size column = 0;
  for (; column + kLanes<float> <= width; column += kLanes<float>)
    largest = larger(largest, (Words)load(row + column) << 1);
  if (column < width) largest = larger(largest, (Words)load_first(row + column, width - column) << 1);
  return same_bits<float>(across_lanes(largest, larger)[0] >> 1);
}

// A row with NaN or infinity gets a scale of NaN. One too small to divide by counts as zeros.
void narrow_rows(const View* views, const Operand* operands, Range rows, Size width) {
  constexpr float kRounder = 0x1.8p23f, kSmallest = 0x1p-119f;
  const View to = operands[0].in(views), from = operands[1].in(views);
  for (Size row = rows.begin; row < rows.end; ++row) {
    const float* source = reinterpret_cast<const float*>(from.row(row));
    const float largest = largest_magnitude(source, width), factor = largest < kSmallest ? 0 : 127 / largest;
    Words total = {};
    write_words<4>(source, width, to.row(row), [&](Register<float> x) FUNCRNN_LAMBDA {
      Register<float> scaled = x * factor;
      keep_rounded(scaled);
      Words whole = (Words)(scaled + kRounder) - same_bits<uint32_t>(kRounder);
      total += whole;
      return low_bytes((Integers)whole);
    });
    if (kFlipped) total = across_lanes(total, [](Words a, Words b) FUNCRNN_LAMBDA { return a + b; });
    const QuadsTrailer trailer = {largest / 127 + (largest - largest), int32_t(total[0] * -128u)};
    __builtin_memcpy(to.row(row) + (width + 3) / 4 * sizeof(Word), &trailer, sizeof(trailer));
  }
}

}  // namespace

extern const ProductKernels FUNCRNN_SET;
const ProductKernels FUNCRNN_SET = {Quads::kStored,
                                    4,
                                    kPanelBytes,
                                    multiply<Quads>,
                                    pack_words<uint8_t, 4, kFlipped, stored_bits>,
                                    pack_words_transposed<4, kFlipped>,
                                    nullptr,
                                    nullptr,
                                    nullptr,
                                    narrow_rows,
                                    sizeof(QuadsTrailer) / sizeof(Word)};

}  // namespace funcrnn
