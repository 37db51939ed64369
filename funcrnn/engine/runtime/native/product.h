// Rows times a matrix: the matrix, cut into passes that suit the cache, and the loops around the kernel.
#pragma once

#include <vector>

#include "kernels.h"

namespace funcrnn {

// One of several equal shares of some work.
struct Share {
  Size piece, pieces;

  Range of(Range whole, Size multiple = 1) const;
  Range of_columns(const ProductKernels& kernels, Size width) const;  // In whole panels.
};

// 0, 1, 2, ...: the index of a view whose rows are evenly spaced.
constexpr Size kCounted = 1024;
const Size* counting();

// The right factor where it lies: `depth` rows of `width` numbers, or if transposed `width` rows of `depth`.
struct Matrix {
  const char* data;
  Size stride;  // In bytes.
  bool transposed;
  Size depth, width;
  const float* scales;  // By which the columns of its product are multiplied, or null.
};

class Product {
 public:
  static Size packed_bytes(const ProductKernels& kernels, const Matrix& matrix);

  // `panels` has `packed_bytes`, or is null for a matrix that is to be read where it lies.
  Product(const ProductKernels& kernels, const Matrix& matrix, Size usual_rows, char* panels);

  const ProductKernels& kernels() const { return kernels_; }
  const Matrix& matrix() const { return matrix_; }

  // Every share must be packed before the first `run`.
  void pack(Share share) const;

  // Writes this share of the columns of `target`. However the columns or the rows are shared, each number gets the same
  // bits. `workspace` has `workspace_bytes()`, and is this thread's alone.
  void run(View left, View target, Size rows, Share share, bool backwards, char* workspace) const;
  Size workspace_bytes() const;

  // Writes every column. The matrix is packed and not for a matrix unit; the numbers of a row of `left` are `left_step`
  // bytes apart.
  void run_strided(View left, Size left_step, View target, Size rows) const;

 private:
  // Some rows of the panels. The kernel adds up their terms in registers.
  struct Pass {
    Range rows;
    char* panels;
  };

  void run_in_place(View left, Size column, Multiplication& product) const;
  void run_packed(View left, Size left_step, Size column, Multiplication& product) const;
  void run_narrowed(View left, Size column, Multiplication product, char* workspace) const;
  char* panel_at(const Pass& pass, Size column) const;
  Size panel_step(const Pass& pass) const { return pass.rows.size() * kernels_.row_bytes; }
  Size narrowed_stride() const;

  const ProductKernels& kernels_;
  Matrix matrix_;
  std::vector<Pass> passes_;
};

}  // namespace funcrnn
