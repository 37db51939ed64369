// A product instruction: its matrices, cut into passes that suit the cache, and the loops around the kernel.
#pragma once

#include <vector>

#include "memory.h"
#include "plan.h"

namespace funcrnn {

// One of several equal shares of some work.
struct Share {
  Size piece, pieces;

  Range of(Range whole, Size multiple = 1) const;
  Range of_columns(const Plan& plan, Size width) const;  // In whole strips of panels.
};

// How many rows of a left factor with this many columns stay in the cache while the panels pass by.
Size rows_in_cache(const Plan& plan, Size rows, Size depth);

// 0, 1, 2, ...: the index of a view whose rows are evenly spaced. No pass is deeper than it is long.
constexpr Size kDeepestPass = 1024;
const Size* counting();

class Product {
 public:
  Product() = default;
  Product(const Plan& plan, const Instruction& instruction, Size usual_rows, Arena& arena);

  // Every share must be packed before the first `run`.
  void pack(Share share) const;
  void run(const View* views, Range rows, Share share, bool backwards, Wanted wanted) const;

 private:
  // Some rows of one matrix.
  struct Slice {
    Size matrix;
    Range rows;
    char* panels;  // Null if it is read where it lies.
    Size panel_step;
  };
  enum Reading { kPacked, kInPlace, kInPlaceTransposed };
  // Slices that the kernel adds up in registers.
  struct Pass {
    Slice slices[kMostTerms];
    Size count, depth;
    Reading reading;
  };

  void append(Size matrix, Range rows, Reading reading, Size deepest);
  Term term(const Slice& slice, const View* views, Size column) const;

  const Plan* plan_ = nullptr;
  const Instruction* instruction_ = nullptr;
  std::vector<Pass> passes_;
};

}  // namespace funcrnn
