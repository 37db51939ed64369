// The matrix product kernels. kernels/ is compiled once for each instruction set to provide them.
#pragma once

#include <cstdint>

// Code that is shared with kernels/ is always inlined, so that the linker never picks a copy with wider instructions.
#define FUNCRNN_INLINE inline __attribute__((always_inline))

namespace funcrnn {

using Size = int64_t;

// Rows at any distance from each other: row i starts at base + index[i] * stride, in bytes.
struct View {
  char* base;
  const Size* index;
  Size stride;

  FUNCRNN_INLINE char* row(Size i) const { return base + index[i] * stride; }
  FUNCRNN_INLINE View shifted(Size bytes) const { return {base + bytes, index, stride}; }
  FUNCRNN_INLINE View from_row(Size i) const { return {base, index + i, stride}; }
};

struct Range {
  Size begin, end;

  FUNCRNN_INLINE Size size() const { return end - begin; }
};

// A matrix is read in panels: strips of columns whose sums fill one cache line.
constexpr Size kPanelBytes = 64;
constexpr Size kMostProductRows = 192;  // A kernel keeps the address of each on its stack.

// The two factors of `left @ right`. Element (i, k) of the left is at left.row(i) + k * left_step, and row k of the
// right's panel p at right + p * panel_step + k * ProductKernels::row_bytes. Every panel can be read in full.
struct Term {
  View left;
  Size left_step;
  const char* right;
  Size panel_step;
  Size depth;
};

// target = addend + scales * term. The addend has no base if there is none, and may be the target. Rows are written in
// order, so several may add to the same row.
struct Multiplication {
  Term term;
  View target, addend;
  const float* scales;  // One for each column, or null. Only 8-bit matrices have them.
  Range rows;           // At most kMostProductRows.
  Size width;
  bool backwards;  // Reads the right factor from its end.
};

// Copies `depth` rows of `width` columns into panels that lie `panel_step` bytes apart, and pads the last with zeros.
using PackFunction = void (*)(View source, Size depth, Size width, char* panels, Size panel_step);

// Writes a row of `depth` numbers as one or more rows of words, `stride` bytes apart, and gives their count. The
// products of those add up to the row's. `spare` has room for the row, rounded up to a whole panel.
using NarrowFunction = Size (*)(const float* row, Size depth, char* words, Size stride, float* spare);

// How a product holds its factors; ../../program/products.py has the same list. The first five multiply real numbers,
// and widen the matrix as they read it. The last two are for the processor's matrix units. These take a group of
// neighbours in k from each factor, as one 32-bit word, and add their dot product to a 32-bit sum. So the left factor
// must be narrowed first.
enum Format { kFloat32, kFloat64, kBfloat16, kFloat16, kInt8, kBfloat16Pairs, kInt8Quads, kFormats };

struct ProductKernels {
  Size real_bytes, stored_bytes;  // Of a number of the result, and of the matrix.
  Size group, row_bytes;          // A row of a panel holds `group` rows of the matrix.
  void (*multiply)(const Multiplication&);
  PackFunction pack;
  PackFunction pack_transposed;  // The source has `width` rows of `depth` columns.
  PackFunction pack_reals;       // From real numbers, for sums of outer products. Not every format has it.
  // With a group of 1. For these the right factor is not packed, but has its rows `panel_step` apart.
  void (*multiply_in_place)(const Multiplication&);
  void (*multiply_transposed)(const Multiplication&);
  // With a larger group. A row becomes up to `most_parts` rows, each with `trailer` more words after its own.
  NarrowFunction narrow;
  Size most_parts, trailer;

  FUNCRNN_INLINE Size panel_rows(Size depth) const { return (depth + group - 1) / group; }
  FUNCRNN_INLINE Size panel_columns() const { return kPanelBytes / real_bytes; }
};

struct InstructionSet {
  const char* name;
  const ProductKernels* products[kFormats];  // Null for a format that is not to be had.
};

// The i-th widest set that this processor runs, or null past the last.
const InstructionSet* instruction_set(Size i);

// Throws std::runtime_error if this processor lacks them.
const ProductKernels& kernels_for(Size set, Size format);

}  // namespace funcrnn
