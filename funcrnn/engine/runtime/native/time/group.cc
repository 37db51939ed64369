#include "group.h"

#include <cstring>
#include <numeric>

namespace funcrnn::in_time {

Group::Group(const Plan& plan, const KernelCode& code, Arena& arena)
    : plan_(plan), kernel_(code, arena), state_bytes_(plan.state_bytes * plan.width) {
  // Zeros, since the bytes that the kernel does not write are compared too.
  for (char** state : {&starts_, &state_, &next_state_})
    std::memset(*state = arena.take(state_bytes_), 0, state_bytes_);
  for (const Array* array : code.arrays) {
    Slot slot = {array, nullptr, nullptr, total_count_};
    if (array->is_stream()) {
      slot.block = arena.take(array->outer * plan.block * array->bytes() * plan.width);
      slot.mover = mover_for(plan.vector_bytes, array->itemsize, plan.width, array->role == Role::kRead);
    } else if (array->role == Role::kTotal) {
      slot.block = arena.take(array->bytes() * plan.width);
      total_count_ += array->inner * plan.width;
    } else if (array->role == Role::kFirst) {
      parts_.push_back(array);
    }
    slots_.push_back(slot);
    char* state = array->role == Role::kFirst ? state_ : array->role == Role::kLast ? next_state_ : nullptr;
    buffers_.push_back(state ? state + array->offset * plan.width : slot.block ? slot.block : array->data);
  }
  arena.fence();
}

void Group::take(Size first, const std::vector<Size>& ends, Arena& arena) {
  first_ = first;
  ends_ = ends;
  has_run_ = false;
  states_.reserve(arena, ends.size() * state_bytes_);
  totals_.reserve(arena, ends.size() * total_count_ * sizeof(double));
  arena.fence();
}

namespace {

// Calls visit(place in a `State`, place among the lanes, bytes) for each element of these parts. The usual size is
// passed as a constant, so that copying an element takes one instruction.
template <class F>
void each_element(const std::vector<const Array*>& parts, Size width, Size lane, F visit) {
  for (const Array* part : parts) {
    for (Size at = part->offset; at < part->offset + part->bytes(); at += part->itemsize) {
      const Size own = at * width + lane * part->itemsize;
      part->itemsize == 4 ? visit(at, own, 4) : visit(at, own, part->itemsize);
    }
  }
}

}  // namespace

void Group::set_start(Size lane, const State& state) {
  has_new_starts_ = has_new_starts_ || !starts_from(lane, state);
  each_element(parts_, plan_.width, lane,
               [&](Size at, Size own, Size bytes) { std::memcpy(starts_ + own, &state[at], bytes); });
}

void Group::get_last(Size lane, State& state) const {
  const char* last = state_after(ends_.size() - 1);
  each_element(parts_, plan_.width, lane,
               [&](Size at, Size own, Size bytes) { std::memcpy(&state[at], last + own, bytes); });
}

bool Group::starts_from(Size lane, const State& state) const {
  bool same = true;
  each_element(parts_, plan_.width, lane,
               [&](Size at, Size own, Size bytes) { same = same && !std::memcmp(starts_ + own, &state[at], bytes); });
  return same;
}

Size Group::run() {
  if (has_run_ && !has_new_starts_) return 0;
  std::memcpy(state_, starts_, state_bytes_);
  Size done = 0;
  for (size_t segment = 0; segment < ends_.size(); ++segment) {
    double* totals = totals_over(segment);
    std::fill_n(totals, total_count_, 0.0);
    while (done < ends_[segment]) {
      const Size count = std::min(plan_.block, ends_[segment] - done);
      run_block({done, count}, totals);
      done += count;
    }
    if (has_run_ && !std::memcmp(state_after(segment), state_, state_bytes_)) break;
    std::memcpy(state_after(segment), state_, state_bytes_);
  }
  has_run_ = true;
  has_new_starts_ = false;
  return done;
}

void Group::run_block(Steps within_chunk, double* totals) {
  transfer(true, within_chunk);
  kernel_.run(kNoThreads, buffers_.data(), within_chunk.count);
  transfer(false, within_chunk);
  std::memcpy(state_, next_state_, state_bytes_);
  for (const Slot& slot : slots_) {
    if (slot.array->role != Role::kTotal) continue;
    const Adder add = adder_for(plan_.vector_bytes, slot.array->itemsize);
    add(slot.block, totals + slot.first_total, slot.array->inner * plan_.width);
  }
}

void Group::transfer(bool inputs, Steps within_chunk) {
  const Steps range = {first_ + within_chunk.first, within_chunk.count};
  for (const Slot& slot : slots_) {
    const Array& array = *slot.array;
    if (!array.is_stream() || (array.role == Role::kRead) != inputs) continue;
    const Size step = plan_.reverse ? -array.bytes() : array.bytes();
    for (Size row = 0; row < array.outer; ++row) {
      char* block = slot.block + row * range.count * array.bytes() * plan_.width;
      slot.mover({plan_.address(array, range, row), ends_.back() * step, range.count * step, block, plan_.width,
                  range.count * array.inner});
    }
  }
}

void Group::add_totals(Size lanes) {
  // The first segment's totals take in the others', so the group must take new chunks before it runs again.
  double* all = totals_over(0);
  const Adder add = adder_for(plan_.vector_bytes, sizeof(double));
  for (size_t segment = 1; segment < ends_.size(); ++segment) {
    add(reinterpret_cast<const char*>(totals_over(segment)), all, total_count_);
  }
  for (const Slot& slot : slots_) {
    if (slot.array->role != Role::kTotal) continue;
    for (Size i = 0; i < slot.array->inner; ++i) {
      const double* own = all + slot.first_total + i * plan_.width;
      reinterpret_cast<double*>(slot.array->data)[i] += std::accumulate(own, own + lanes, 0.0);
    }
  }
}

}  // namespace funcrnn::in_time
