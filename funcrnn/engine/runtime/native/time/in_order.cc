#include "in_order.h"

#include <cstring>

#include "vectors.h"

namespace funcrnn::in_time {
namespace {

constexpr Size kCopiedBytes = Size{256} << 10;  // Fits the second cache.

// A kernel takes the number of its steps for the distance between a stream's outer rows too.
bool has_rows_apart(const Array& array) { return array.is_stream() && array.outer > 1; }

}  // namespace

InOrder::InOrder(const Plan& plan, const KernelCode& code, Arena& arena)
    : plan_(plan), arrays_(code.arrays), kernel_(code, arena), buffers_(arrays_.size()) {
  Size step_bytes = 0;
  for (const Array* array : arrays_) step_bytes += has_rows_apart(*array) ? array->outer * array->bytes() : 0;
  most_copied_ = step_bytes ? std::min(divide_up(kCopiedBytes, step_bytes), plan.steps) : 0;
  own_.reserve(arrays_.size());
  for (const Array* array : arrays_) {
    const bool is_result = array->role == Role::kLast || array->role == Role::kTotal;
    const Size copies = has_rows_apart(*array) ? array->outer * most_copied_ : is_result;
    own_.push_back(copies ? arena.take(copies * array->bytes()) : nullptr);
  }
}

void InOrder::advance(const Pool& pool, Steps range, State& state, bool adds) {
  const Size most = copies() && range.count < plan_.steps ? most_copied_ : range.count;
  for (Size done = 0; done < range.count; done += most) {
    call(pool, {range.first + done, std::min(most, range.count - done)}, state, adds);
  }
}

void InOrder::call(const Pool& pool, Steps range, State& state, bool adds) {
  auto is_copied = [&](const Array& array) { return has_rows_apart(array) && range.count < plan_.steps; };
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Array& array = *arrays_[i];
    const Size row_bytes = range.count * array.bytes();
    if (array.role == Role::kFixed) {
      buffers_[i] = array.data;
    } else if (array.role == Role::kFirst) {
      buffers_[i] = state.data() + array.offset;
    } else {
      buffers_[i] = array.is_stream() && !is_copied(array) ? plan_.address(array, range, 0) : own_[i];
    }
    if (array.role != Role::kRead || !is_copied(array)) continue;
    for (Size row = 0; row < array.outer; ++row) {
      std::memcpy(own_[i] + row * row_bytes, plan_.address(array, range, row), row_bytes);
    }
  }

  kernel_.run(pool, buffers_.data(), range.count);

  for (size_t i = 0; i < arrays_.size(); ++i) {
    const Array& array = *arrays_[i];
    const Size row_bytes = range.count * array.bytes();
    if (array.role == Role::kLast) {
      std::memcpy(state.data() + array.offset, own_[i], array.bytes());
    } else if (array.role == Role::kTotal && adds) {
      adder_for(plan_.vector_bytes, array.itemsize)(own_[i], reinterpret_cast<double*>(array.data), array.inner);
    }
    if (array.role != Role::kWritten || !is_copied(array)) continue;
    for (Size row = 0; row < array.outer; ++row) {
      std::memcpy(plan_.address(array, range, row), own_[i] + row * row_bytes, row_bytes);
    }
  }
}

}  // namespace funcrnn::in_time
