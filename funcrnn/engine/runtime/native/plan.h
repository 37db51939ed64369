// A row program as ../schedule.py lays it out for this interpreter. ../encode.py writes the words that `decode` reads.
#pragma once

#include <vector>

#include "kernels.h"

namespace funcrnn {

// An argument or result of the call. No two results overlap each other or an argument.
struct Array {
  char* data;
  Type type;
  std::vector<Size> shape;
  bool writable;
};

// Which row of a region belongs to a given row of the batch at a given step.
enum class Layout {
  kShared,      // Array (width): the same for all.
  kPerRow,      // Array (B, width).
  kTimeMajor,   // Array (T, B, width).
  kBatchMajor,  // Array (B, T, width).
  kTile,        // Scratch that lasts for one tile of rows, within one run of row operations.
  kSlot,        // Scratch with a row for each row in progress, which lasts from step to step.
  kBlock,       // Scratch with a row for each row and step of a block of steps.
};
constexpr int kLayouts = 7;

struct Region {
  Layout layout;
  Size width;
  const Array* array;  // Null for scratch.

  bool is_stream() const { return layout == Layout::kTimeMajor || layout == Layout::kBatchMajor; }
};

// The matrix of one term of a product, or the result of one sum.
struct Matrix {
  const Array* array;
  bool transposed;
  const float* scales = nullptr;  // By which the columns of its product are multiplied.

  Size depth() const { return array->shape[transposed]; }
};

struct Instruction {
  enum Kind {
    kRowwise,        // operands: the target, then the sources.
    kTotal,          // operands: the source, whose rows are added to matrices[0], which has rank 1.
    kProduct,        // operands: the target, then the left factor of each of the matrices, then optionally an addend.
    kOuterProducts,  // operands: the right factor, then the left factor of the sum in each of the matrices.
    kNarrow,         // operands: a left factor in a format's words, and its source. It is decoded as kRowwise.
  };

  Kind kind;
  Size width;
  RowFunction run;
  const ProductKernels* format;
  std::vector<Operand> operands;
  std::vector<Matrix> matrices;
  bool packs;   // Whether a product packs its matrices, or reads them in place.
  Size number;  // Its position among all the instructions of the plan.
};

// kStart and kFinish run once for each row. kBefore and kAfter run on a whole block of steps, around kLoop's steps.
enum Phase { kStart, kBefore, kLoop, kAfter, kFinish, kPhases };

// How the work is cut up. ../tuning.py explains each field.
struct Tuning {
  Size groups, members, pipelined, rows_at_once, block_rows, tile_rows;

  Size threads() const { return groups > 1 ? groups : members; }  // Of the team that starts the call.
};

struct Plan {
  Size rows, steps;
  Type real;
  const Kernels* kernels;
  bool reverse;
  Tuning tuning;
  std::vector<Region> regions;
  const Region* active;  // Null if every step counts.
  std::vector<Instruction> phases[kPhases];
  Size instruction_count;

  Size bytes(Size columns) const { return columns * (real == Type::kFloat64 ? 8 : 4); }
  Size columns(Size bytes) const { return real == Type::kFloat64 ? bytes / 8 : bytes / 4; }
};

Size size_of(Type type);

// Throws std::invalid_argument unless the plan stays inside its arrays, which must outlive it.
Plan decode(const int64_t* words, Size count, const std::vector<Array>& arrays);

}  // namespace funcrnn
