// Sums over rows of outer products, `left.T @ right`: the gradient of a matrix of weights.
//
// One step has too few rows to make a pass over the total worth while. So rows are gathered, in the order in which the
// kernel reads them, and multiplied when there are enough. Several sums may share their right factor.
#pragma once

#include <vector>

#include "product.h"

namespace funcrnn {

class Task;

class OuterSums {
 public:
  // `heights` are the widths of the left factors.
  OuterSums(Task& task, const ProductKernels& kernels, std::vector<Size> heights, Size width);

  // Starts new sums, whose rows lie `stride` bytes apart. The totals need not be initialised.
  void begin(char* const* totals, Size stride);
  // With `pieces` above 1, the task's team shares the multiplying.
  void add(Task& task, const View* lefts, View right, Size rows, Size pieces);
  void finish(Task& task, Size pieces);

 private:
  void multiply(Share share) const;

  const ProductKernels& kernels_;
  std::vector<Size> heights_;
  Size width_;
  std::vector<char*> left_panels_, totals_;
  char* right_panels_;
  Size stride_ = 0;
  Size filled_ = 0;  // Rows of the panels.
  bool has_terms_ = false;
};

}  // namespace funcrnn
