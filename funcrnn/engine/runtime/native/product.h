// A product instruction: its matrices, cut into passes that suit the cache, and the loops around the kernel.
#pragma once

#include <vector>

#include "memory.h"
#include "panels.h"
#include "plan.h"

namespace funcrnn {

// One of several equal shares of some work.
struct Share {
  Size piece, pieces;

  Range of(Range whole, Size multiple = 1) const;
  Range of_columns(const Plan& plan, Size width) const;  // In whole strips of panels.
};

// 0, 1, 2, ...: the index of a view whose rows are evenly spaced.
constexpr Size kCounted = 1024;
const Size* counting();

class Product {
 public:
  Product() = default;
  Product(const Plan& plan, const Instruction& instruction, Size usual_rows, ThreadTeam& team, Arena& arena);

  // Every share must be packed before the first `run`.
  bool needs_packing() const { return !passes_.empty() && !panels_.packed(); }
  void pack(Share share) const;
  void mark_packed() { panels_.mark_packed(); }
  void run(const View* views, Range rows, Share share, bool backwards, Prefetch prefetch) const;

 private:
  // Some rows of one matrix's panels.
  struct Slice {
    Size matrix;
    Range rows;
    char* panels;
  };
  // Slices that the kernel adds up in registers. Their panels are interleaved.
  struct Pass {
    Slice slices[kMostTerms];
    Size count, depth;
  };

  void pack(const Pass& pass, const Slice& slice, Range columns) const;
  void run_in_place(const View* views, Size column, Multiplication& product) const;
  void run_packed(const View* views, Size column, Multiplication& product) const;
  char* panel_at(const Pass& pass, const Slice& slice, Size column) const;
  Size panel_step(const Pass& pass) const { return pass.depth * instruction_->format->row_bytes; }

  const Plan* plan_ = nullptr;
  const Instruction* instruction_ = nullptr;
  std::vector<Pass> passes_;
  Panels panels_;
};

}  // namespace funcrnn
