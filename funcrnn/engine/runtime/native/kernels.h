// What the interpreter asks of the processor. kernels/ is compiled once for each instruction set to provide it.
#pragma once

#include <cstdint>

// Code that is shared with kernels/ is always inlined, so that the linker never picks a copy with wider instructions.
#define FUNCRNN_INLINE inline __attribute__((always_inline))

namespace funcrnn {

using Size = int64_t;

// kReal is whichever of float32 and float64 the program computes in.
enum class Type { kReal, kBool, kInt8, kBfloat16, kFloat16, kFloat32, kFloat64 };

// Rows at any distance from each other: row i starts at base + index[i] * stride, in bytes.
struct View {
  char* base;
  const Size* index;
  Size stride;

  FUNCRNN_INLINE char* row(Size i) const { return base + index[i] * stride; }
  FUNCRNN_INLINE View shifted(Size bytes) const { return {base + bytes, index, stride}; }
};

struct Range {
  Size begin, end;

  FUNCRNN_INLINE Size size() const { return end - begin; }
};

// The columns of views[region] that start `offset` bytes into each row.
struct Operand {
  Size region, offset;

  FUNCRNN_INLINE View in(const View* views) const { return views[region].shifted(offset); }
};

// Writes operands[0] from the others. The target may be the very columns of a source, but overlap it in no other way.
using RowFunction = void (*)(const View* views, const Operand* operands, Range rows, Size width);

struct RowOperation {
  enum Shape { kMap, kRepeat, kReduce };  // kRepeat reads one column, and kReduce writes one.

  const char* name;
  RowFunction run;
  int sources;
  Shape shape = kMap;
  Type source = Type::kReal, target = Type::kReal;
};

// A matrix is read in panels: strips of columns whose sums fill one cache line.
constexpr Size kPanelBytes = 64;
constexpr Size kMostTerms = 4, kMostProductRows = 192;

// One term `left @ right`. Element (i, k) of the left is at left.row(i) + k * left_step, and row k of the right's
// panel p at right + p * panel_step + k * ProductKernels::row_bytes. Every panel can be read in full.
struct Term {
  View left;
  Size left_step;
  const char* right;
  Size panel_step;
  Size depth;
};

struct ByteRange {
  const char* start;
  Size bytes;
};

// Memory that will be needed soon. A product keeps the memory system idle, so it is the time to fetch it.
struct Prefetch {
  const ByteRange* ranges;
  Size count;
};

// target = addend + scales * the sum of the terms. The addend has no base if there is none, and may be the target.
struct Multiplication {
  Term terms[kMostTerms];
  Size term_count;
  View target, addend;
  const float* scales;  // One for each column, or null. Only 8-bit matrices have them.
  Range rows;           // At most kMostProductRows.
  Size width;
  bool backwards;  // Reads the right factor from its end.
  Prefetch prefetch;
};

// Copies `depth` rows of `width` columns into panels that lie `panel_step` bytes apart, and pads the last with zeros.
using PackFunction = void (*)(View source, Size depth, Size width, char* panels, Size panel_step);

// How a product holds its factors. The first four multiply real numbers, and widen the matrix as they read it.
// The last two are for the processor's matrix units. These take a group of neighbours in k from each factor, as one
// 32-bit word, and add their dot product to a 32-bit sum. So the left factor must be narrowed first.
enum Format { kRealFormat, kBfloat16Format, kFloat16Format, kInt8Format, kBfloat16Pairs, kInt8Quads, kFormats };

// A row that is narrowed to kInt8Quads has these after its words.
struct QuadsTrailer {
  float scale;
  int32_t offset;  // To add to each sum, where the instruction can only take the matrix unsigned.
};

struct ProductKernels {
  Type stored;
  Size group, row_bytes;  // A row of a panel holds `group` rows of the matrix.
  void (*multiply)(const Multiplication&);
  PackFunction pack;
  PackFunction pack_transposed;  // The source has `width` rows of `depth` columns.
  PackFunction pack_reals;       // From real numbers, for sums of outer products. Not every format has it.
  // With a group of 1. These take one term, whose right factor is not packed but has its rows `panel_step` apart.
  void (*multiply_in_place)(const Multiplication&);
  void (*multiply_transposed)(const Multiplication&);
  // With a larger group: makes the words of a left factor, and then `trailer` more.
  RowFunction narrow;
  Size trailer;

  FUNCRNN_INLINE Size panel_rows(Size depth) const { return (depth + group - 1) / group; }
};

constexpr Size kHashedBytes = 4096;

struct Kernels {
  const RowOperation* operations;
  Size operation_count;
  void (*add_rows)(View source, Range rows, Size width, double* totals);
  // Two hashes of at most kHashedBytes. The key is one cache line longer than that.
  void (*hash)(ByteRange block, const uint32_t* key, uint64_t* results);
  const ProductKernels* products[kFormats];  // Null for a format that is not to be had.
};

struct InstructionSet {
  const char* name;
  Kernels float32, float64;
};

// The i-th widest set that this processor runs, or null past the last.
const InstructionSet* instruction_set(Size i);

}  // namespace funcrnn
