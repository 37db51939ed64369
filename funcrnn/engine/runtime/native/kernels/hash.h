// NH (Black et al., 1999), twice, with the key shifted: two blocks that differ get the same pair once in 2^64 keys.
#pragma once

#include "formats.h"

namespace funcrnn {
namespace {

using Longs = Lanes<double>::Bits;

// The product of the two halves of each 64-bit lane.
FUNCRNN_INLINE Longs halves_multiplied(Longs x) {
#if defined(FUNCRNN_AVX512)
  return (Longs)_mm512_mul_epu32((__m512i)x, (__m512i)(x >> 32));
#elif defined(FUNCRNN_AVX2)
  return (Longs)_mm256_mul_epu32((__m256i)x, (__m256i)(x >> 32));
#elif defined(FUNCRNN_NEON)
  return (Longs)vmull_u32(vmovn_u64((uint64x2_t)x), vshrn_n_u64((uint64x2_t)x, 32));
#elif FUNCRNN_VECTOR_BYTES == 16 && defined(__SSE2__)
  return (Longs)__builtin_ia32_pmuludq128((Integers)x, (Integers)(x >> 32));
#else
  return (x & 0xffffffff) * (x >> 32);
#endif
}

void hash(ByteRange block, const uint32_t* key, uint64_t* results) {
  auto words_at = [](const void* address) FUNCRNN_LAMBDA {
    Words words;
    __builtin_memcpy(&words, address, sizeof(words));
    return words;
  };
  Longs sums[2] = {};
  auto add = [&](Words words) FUNCRNN_LAMBDA {
    sums[0] += halves_multiplied((Longs)(words + words_at(key)));
    sums[1] += halves_multiplied((Longs)(words + words_at(key + kPanelBytes / 4)));
    key += kLanes<float>;
  };
  Size done = 0;
  for (; done + kVectorBytes <= block.bytes; done += kVectorBytes) add(words_at(block.start + done));
  if (done < block.bytes) {
    char last[kVectorBytes];
    copy_padded<kVectorBytes>(block.start + done, block.bytes - done, last);
    add(words_at(last));
  }
  results[0] = results[1] = 0;
  for (Size i = 0; i < 2 * kLanes<double>; ++i) results[i % 2] += sums[i % 2][i / 2];
}

}  // namespace
}  // namespace funcrnn
