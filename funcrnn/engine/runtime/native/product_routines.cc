// The routines for matrix products. ../../program/products.py lists their buffers and settings.
#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "task.h"

namespace funcrnn {
namespace {

// In multiply-adds. Less takes under 2 microseconds, which is what handing half to another thread and back costs.
constexpr Size kWorthSharing = 160 << 10;
constexpr Size kRowsToReadMatrix = 4;   // Reading the matrix from the second cache costs about as much as four rows do.
constexpr Size kBlockRows = 144;        // Whole tiles. The matrix passes through the cache once for each block.
constexpr Size kSlabBytes = 256 << 10;  // Half of the smallest second cache in use.

// Reads a routine's settings in order.
class Settings {
 public:
  explicit Settings(const int64_t* values) : next_(values) {}

  Size next() { return *next_++; }

  const ProductKernels& kernels() {
    const Size set = next();
    return kernels_for(set, next());
  }

 private:
  const int64_t* next_;
};

char* bytes_of(void* buffer) { return static_cast<char*>(buffer); }

// The settings that describe a matrix.
struct Weights {
  Weights(void* values, void* scales, Settings& settings) : kernels(settings.kernels()) {
    matrix.data = bytes_of(values) + settings.next() * kernels.stored_bytes;
    matrix.stride = settings.next() * kernels.stored_bytes;
    matrix.transposed = settings.next();
    matrix.depth = settings.next();
    matrix.width = settings.next();
    const Size first_scale = settings.next();
    matrix.scales = first_scale < 0 ? nullptr : static_cast<const float*>(scales) + first_scale;
    usual_rows = settings.next();
    packs = settings.next();
    if (!packs && kernels.narrow) throw std::invalid_argument("a matrix unit needs a packed matrix");
  }

  Matrix columns(Range some) const {
    Matrix part = matrix;
    part.data += some.begin * (matrix.transposed ? matrix.stride : kernels.stored_bytes);
    part.scales = matrix.scales ? matrix.scales + some.begin : nullptr;
    part.width = some.size();
    return part;
  }

  const ProductKernels& kernels;
  Matrix matrix;
  Size usual_rows;
  bool packs;
};

Product prepared(Task& task, const Weights& weights) {
  char* panels = weights.packs ? task.run.take(Product::packed_bytes(weights.kernels, weights.matrix)) : nullptr;
  Product product(weights.kernels, weights.matrix, weights.usual_rows, panels);
  if (panels) task.share(task.members, [&](Size piece) { product.pack({piece, task.members}); });
  return product;
}

// The members of the team share the columns.
void multiply_by_columns(Task& task, const Product& product, const View& left, const View& target, Size rows,
                         bool backwards) {
  const Matrix& matrix = product.matrix();
  const Size work = (rows + kRowsToReadMatrix) * product.kernels().panel_rows(matrix.depth) * matrix.width;
  const Size pieces = work < kWorthSharing ? 1 : task.members, bytes = product.workspace_bytes();
  char* workspace = task.workspace(pieces * bytes);
  task.share(pieces, [&product, left, target, rows, pieces, backwards, workspace, bytes](Size piece) {
    product.run(left, target, rows, {piece, pieces}, backwards, workspace + piece * bytes);
  });
}

// In a loop

void prepare_product(Task& task, void* const* buffers, const int64_t* values) {
  Settings settings(values);
  const Size number = settings.next();
  task.run.products.erase(number);
  task.run.products.emplace(number, prepared(task, {buffers[0], buffers[1], settings}));
}

// Evenly spaced rows in a buffer.
struct Rows {
  Rows(void* buffer, Settings& settings) : first(bytes_of(buffer) + settings.next()), stride(settings.next()) {}

  View from(Size row) const { return {first + row * stride, counting(), stride}; }

  char* first;
  Size stride;
};

// Every other step reads the matrix backwards, and so begins with what the step before left in the cache.
void multiply(Task& task, void* const* buffers, const int64_t* values) {
  Settings settings(values);
  const Product& product = task.run.products.at(settings.next());
  const Size rows = settings.next();
  const Rows left(buffers[0], settings), target(buffers[1], settings);
  const bool backwards = settings.next() % 2;
  for (Size row = 0; row < rows; row += kCounted)
    multiply_by_columns(task, product, left.from(row), target.from(row), std::min(kCounted, rows - row), backwards);
}

// It packs the matrix a slab at a time, into the caller's memory. It uses nothing of the task's, so several threads of
// a team may call it at once.
void multiply_once(Task&, void* const* buffers, const int64_t* values) {
  Settings settings(values);
  const Size rows = settings.next();
  const Rows left(buffers[0], settings), target(buffers[2], settings);
  const Size left_step = settings.next(), slab_width = settings.next();
  char* panels = bytes_of(buffers[3]) + settings.next();
  const Weights weights(buffers[1], nullptr, settings);
  for (Size first = 0; first < weights.matrix.width; first += slab_width) {
    const Matrix slab = weights.columns({first, std::min(weights.matrix.width, first + slab_width)});
    const Product product(weights.kernels, slab, rows, panels);
    product.pack({0, 1});
    for (Size row = 0; row < rows; row += kCounted) {
      const View part = target.from(row).shifted(first * weights.kernels.real_bytes);
      product.run_strided(left.from(row), left_step, part, std::min(kCounted, rows - row));
    }
  }
}

constexpr Size kMostLefts = 4;

void begin_outer_sums(Task& task, void* const* buffers, const int64_t* values) {
  Settings settings(values);
  const Size number = settings.next();
  const ProductKernels& kernels = settings.kernels();
  const Size share = settings.next(), width = settings.next(), count = settings.next();
  if (count > kMostLefts) throw std::invalid_argument("too many sums share a factor");
  std::vector<Size> heights;
  char* totals[kMostLefts];
  for (Size i = 0; i < count; ++i) {
    heights.push_back(settings.next());
    totals[i] = bytes_of(buffers[i]) + share * heights[i] * width * kernels.real_bytes;
  }
  OuterSums& sums = task.sums.try_emplace(number, task, kernels, heights, width).first->second;
  sums.begin(totals, width * kernels.real_bytes);
}

void add_outer_products(Task& task, void* const* buffers, const int64_t* values) {
  Settings settings(values);
  OuterSums& sums = task.sums.at(settings.next());
  const Size rows = settings.next(), count = settings.next();
  for (Size row = 0; row < rows; row += kCounted) {
    Settings places = settings;
    View factors[1 + kMostLefts];  // The right one first.
    for (Size i = 0; i <= count; ++i) factors[i] = Rows(buffers[i], places).from(row);
    sums.add(task, factors + 1, factors[0], std::min(kCounted, rows - row), task.members);
  }
}

void finish_outer_sums(Task& task, void* const*, const int64_t* values) {
  task.sums.at(values[0]).finish(task, task.members);
}

// For all steps at once

// The numbers of the rows that are needed. `flags` is null if all are.
std::vector<Size> needed_rows(const char* flags, Size rows) {
  std::vector<Size> needed;
  needed.reserve(rows);
  for (Size row = 0; row < rows; ++row) {
    if (!flags || flags[row]) needed.push_back(row);
  }
  return needed;
}

// Makes each row that is not needed a copy of the one `distance` rows before it.
void repeat_rows(Task& task, const char* flags, Size rows, Size distance, char* target, Size row_bytes) {
  std::vector<Size> sources(rows);
  for (Size i = 0; i < rows; ++i) {
    const Size row = distance > 0 ? i : rows - 1 - i, before = row - distance;
    sources[row] = flags[row] || before < 0 || before >= rows ? row : sources[before];
  }
  task.share(task.members, [&](Size piece) {
    const Range own = Share{piece, task.members}.of({0, rows});
    for (Size row = own.begin; row < own.end; ++row) {
      if (sources[row] != row) std::memcpy(target + row * row_bytes, target + sources[row] * row_bytes, row_bytes);
    }
  });
}

// Few rows read the packed matrix only once. So it is packed a slab at a time, which then never leaves the cache.
void multiply_by_slabs(Task& task, const Weights& weights, View left, View target, Size rows) {
  const ProductKernels& kernels = weights.kernels;
  const Size strip = 4 * kernels.panel_columns(), width = weights.matrix.width;
  const Size strip_bytes = Product::packed_bytes(kernels, weights.columns({0, strip}));
  const Size strips = std::max<Size>(1, kSlabBytes / strip_bytes);
  std::vector<std::vector<std::pair<Size, Product>>> slabs(task.members);  // Each with its first column.
  for (Size member = 0; member < task.members; ++member) {
    const Range own = Share{member, task.members}.of_columns(kernels, width);
    char* panels = task.run.take(strips * strip_bytes);
    for (Size first = own.begin; first < own.end; first += strips * strip) {
      const Matrix slab = weights.columns({first, std::min(own.end, first + strips * strip)});
      slabs[member].emplace_back(first, Product(kernels, slab, weights.usual_rows, panels));
    }
  }
  task.share(task.members, [&](Size member) {
    for (const auto& [first, product] : slabs[member]) {
      product.pack({0, 1});
      product.run(left, target.shifted(first * kernels.real_bytes), rows, {0, 1}, false, nullptr);
    }
  });
}

void multiply_by_blocks(Task& task, const Product& product, View left, View target, Size rows) {
  const Size blocks = round_up(divide_up(rows, kBlockRows), task.members), own = product.workspace_bytes();
  char* workspace = task.workspace(task.members * own);
  std::atomic<Size> next{0};
  task.share(task.members, [&](Size member) {
    for (Size block; (block = next.fetch_add(1, std::memory_order_relaxed)) < blocks;) {
      const Range some = Share{block, blocks}.of({0, rows}, 6);
      const Size first = some.begin;
      product.run(left.from_row(first), target.from_row(first), some.size(), {0, 1}, false, workspace + member * own);
    }
  });
}

void multiply_all_rows(Task& task, void* const* buffers, const int64_t* values) {
  Settings settings(values);
  const Size rows = settings.next(), distance = settings.next();
  const Weights weights(buffers[1], buffers[2], settings);
  const char* flags = distance ? bytes_of(buffers[3]) : nullptr;
  const std::vector<Size> needed = needed_rows(flags, rows);
  const Size count = needed.size(), bytes = weights.kernels.real_bytes;
  const View left = {bytes_of(buffers[0]), needed.data(), weights.matrix.depth * bytes};
  const View target = {bytes_of(buffers[4]), needed.data(), weights.matrix.width * bytes};

  if (count >= task.members * kBlockRows) {
    multiply_by_blocks(task, prepared(task, weights), left, target, count);
  } else if (weights.packs && !weights.kernels.narrow) {
    multiply_by_slabs(task, weights, left, target, count);
  } else {
    multiply_by_columns(task, prepared(task, weights), left, target, count, false);
  }
  if (count < rows) repeat_rows(task, flags, rows, distance, target.base, target.stride);
}

// The work is cut into `runs` of rows, each with totals of its own, `blocks` of both factors' columns, and `strips` of
// the right factor's. That fixes the order of every sum, whichever thread takes which part.
void sum_all_outer_products(Task& task, void* const* buffers, const int64_t* values) {
  Settings settings(values);
  const ProductKernels& kernels = settings.kernels();
  const Size rows = settings.next(), height = settings.next(), width = settings.next();
  const Size runs = settings.next(), blocks = settings.next(), strips = settings.next();
  const std::vector<Size> needed = needed_rows(settings.next() ? bytes_of(buffers[2]) : nullptr, rows);
  const Size bytes = kernels.real_bytes, parts = runs * blocks * strips, members = std::min(task.members, parts);

  std::vector<OuterSums> sums;  // One for each member, or for each strip if there are several.
  for (Size i = 0; i < std::max(members, strips); ++i)
    sums.emplace_back(task, kernels, std::vector<Size>{height},
                      Share{i % strips, strips}.of_columns(kernels, width).size());
  const Size pieces = strips > 1 ? strips : members;
  task.share(pieces, [&](Size piece) {
    const Range columns = Share{piece % strips, strips}.of_columns(kernels, width);
    for (Size part = piece / strips; part < runs * blocks; part += pieces / strips) {
      const Range some = Share{part / blocks, runs}.of({0, Size(needed.size())});
      const Size block = part % blocks, *index = needed.data() + some.begin;
      const View left = {bytes_of(buffers[0]) + block * height * bytes, index, blocks * height * bytes};
      const View right = {bytes_of(buffers[1]) + (block * width + columns.begin) * bytes, index,
                          blocks * width * bytes};
      char* total = bytes_of(buffers[3]) + (part * height * width + columns.begin) * bytes;
      sums[piece].begin(&total, width * bytes);
      sums[piece].add(task, &left, right, some.size(), 1);
      sums[piece].finish(task, 1);
    }
  });
}

const RegisteredRoutine kRoutines[] = {
    {"prepare_product", prepare_product},       {"multiply", multiply},
    {"multiply_once", multiply_once},           {"begin_outer_sums", begin_outer_sums},
    {"add_outer_products", add_outer_products}, {"finish_outer_sums", finish_outer_sums},
    {"multiply_all_rows", multiply_all_rows},   {"sum_all_outer_products", sum_all_outer_products},
};

}  // namespace
}  // namespace funcrnn
