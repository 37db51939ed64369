// Products of 8-bit integers, four to a word, with exact 32-bit sums: AVX512-VNNI, Arm's SDOT, or a stand-in for tests.
//
// Only the matrix is meant to be coarse. One byte for each number of the left factor would lose the small ones beside a
// large one, and give other results than code that multiplies in float32. So a row is written as a sum of *parts*: the
// first is the row rounded to -127 ... 127 times a scale, the next is what that left over, rounded likewise, and so on.
// Most rows take two parts.
#include "words.h"

namespace funcrnn {
namespace {

// VNNI takes one factor unsigned. That is the matrix plus 128, so each sum starts at -128 times the sum of its row.
#if defined(FUNCRNN_NEON)
constexpr uint32_t kFlipped = 0;
#else
constexpr uint32_t kFlipped = 0x80808080;
#endif

// Parts are added until no number is off by more than this share of the row's typical one. That is a tenth of what
// rounding the matrix costs. Four parts hold more digits of the largest number than float32 does.
constexpr float kTolerance = 0x1p-10f;
constexpr Size kMostParts = 4;

// A part has these after its words.
struct Trailer {
  float scale;
  int32_t offset;  // To add to each sum, where the instruction can only take the matrix unsigned.
};

struct Quads : InWords {
  static constexpr bool kHasScales = true;

  static FUNCRNN_INLINE Trailer trailer(const char* row, const Term& term) {
    Trailer read;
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
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

// Magnitudes are compared by their bits, so that NaN is the largest.
FUNCRNN_INLINE Words magnitude_bits(Register<float> x) { return (Words)x << 1 >> 1; }
FUNCRNN_INLINE Words larger(Words a, Words b) { return a > b ? a : b; }
FUNCRNN_INLINE Words plus(Words a, Words b) { return a + b; }

template <Words (*combine)(Words, Words), int kDistance = kLanes<float> / 2>
FUNCRNN_INLINE uint32_t across_lanes(Words x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return across_lanes<combine, kDistance / 2>(combine(x, (Words)exchanged<float, kDistance>((Register<float>)x)));
  }
}

struct Magnitudes {
  float largest;
  float typical;  // The geometric mean of those that are not zero: a float's bits are nearly its logarithm.
};

FUNCRNN_INLINE Magnitudes magnitudes_of(const float* row, Size depth) {
  constexpr int kDropped = 19;  // So that the sum of a row's bits cannot overflow.
  Words largest = {}, logarithms = {}, count = {};
  for (Size k = 0; k < depth; k += kLanes<float>) {
    const Words bits = magnitude_bits(k + kLanes<float> <= depth ? load(row + k) : load_first(row + k, depth - k));
    largest = larger(largest, bits);
    logarithms += bits >> kDropped;
    count -= (Words)(bits != 0);
  }
  const uint32_t present = across_lanes<plus>(count), mean = present ? across_lanes<plus>(logarithms) / present : 0;
  return {same_bits<float>(across_lanes<larger>(largest)), same_bits<float>(mean << kDropped)};
}

// Writes one part, and what it leaves over to `rest`, which may be the row. Gives the largest magnitude of that.
FUNCRNN_INLINE float write_part(const float* row, Size depth, float largest, char* words, float* rest) {
  constexpr float kRounder = 0x1.8p23f, kSmallest = 0x1p-119f;  // A row too small to divide by counts as zeros.
  const float factor = largest < kSmallest ? 0 : 127 / largest;
  const float scale = largest / 127 + (largest - largest);  // NaN if the row has NaN or infinity.
  Words total = {}, left_over = {};
  write_words<4>(row, depth, words, [&](Register<float> x) FUNCRNN_LAMBDA {
    Register<float> scaled = x * factor;
    keep_rounded(scaled);
    const Words whole = (Words)(scaled + kRounder) - same_bits<uint32_t>(kRounder);
    const Register<float> error = x - __builtin_convertvector((Integers)whole, Register<float>) * scale;
    store(rest, error);
    rest += kLanes<float>;
    left_over = larger(left_over, magnitude_bits(error));
    total += whole;
    return low_bytes((Integers)whole);
  });
  const Trailer trailer = {scale, int32_t(across_lanes<plus>(total) * -128u)};
  __builtin_memcpy(words + (depth + 3) / 4 * sizeof(Word), &trailer, sizeof(trailer));
  return same_bits<float>(across_lanes<larger>(left_over));
}

Size narrow(const float* row, Size depth, char* words, Size stride, float* spare) {
  const Magnitudes magnitudes = magnitudes_of(row, depth);
  float largest = write_part(row, depth, magnitudes.largest, words, spare);
  Size parts = 1;
  for (; parts < kMostParts && largest > kTolerance * magnitudes.typical; ++parts)
    largest = write_part(spare, depth, largest, words + parts * stride, spare);
  return parts;
}

}  // namespace

extern const ProductKernels FUNCRNN_SET;
const ProductKernels FUNCRNN_SET = {sizeof(float),
                                    sizeof(int8_t),
                                    4,
                                    kPanelBytes,
                                    multiply<Quads>,
                                    pack_words<uint8_t, 4, kFlipped, stored_bits>,
                                    pack_words_transposed<4, kFlipped>,
                                    nullptr,
                                    nullptr,
                                    nullptr,
                                    narrow,
                                    kMostParts,
                                    sizeof(Trailer) / sizeof(Word)};

}  // namespace funcrnn
