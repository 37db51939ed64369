// The chunks of time that one thread runs side by side, one in each lane of its vectors.
#pragma once

#include "kernel.h"
#include "vectors.h"

namespace funcrnn::in_time {

// Memory that is taken anew only when more is needed.
class Growing {
 public:
  void reserve(Arena& arena, Size bytes) {
    if (!data || bytes > bytes_) data = arena.take(bytes_ = bytes);
  }

  char* data = nullptr;

 private:
  Size bytes_ = 0;
};

// After each run, every lane's outputs, totals and last state are those that follow from its start.
//
// All chunks are cut into the same segments. The group keeps the state at the end of each, and the totals over each.
// So a run from other starts can stop at the first segment's end where the states are as they were: the rest would be
// the same again.
class Group {
 public:
  Group(const Plan& plan, const KernelCode& code, Arena& arena);

  // Takes up new chunks, which follow each other from this step. `ends` has where the segments end within a chunk.
  void take(Size first, const std::vector<Size>& ends, Arena& arena);

  // These two touch only the parts of the state that the kernel has.
  void set_start(Size lane, const State& state);
  void get_last(Size lane, State& state) const;

  bool starts_from(Size lane, const State& state) const;

  // Gives the number of steps that it ran.
  Size run();

  // Adds to the loop's totals those of its first chunks.
  void add_totals(Size lanes);

 private:
  struct Slot {
    const Array* array;
    char* block;  // Of a stream or a total.
    Mover mover;
    Size first_total;  // Of a total, its place among all of them.
  };

  void run_block(Steps within_chunk, double* totals);
  void transfer(bool inputs, Steps within_chunk);
  char* state_after(size_t segment) const { return states_.data + segment * state_bytes_; }
  double* totals_over(size_t segment) const { return reinterpret_cast<double*>(totals_.data) + segment * total_count_; }

  const Plan& plan_;
  Kernel kernel_;
  std::vector<Slot> slots_;
  std::vector<const Array*> parts_;
  std::vector<void*> buffers_;
  Size state_bytes_, total_count_ = 0;  // Of all lanes.
  char *starts_, *state_, *next_state_;
  Growing states_, totals_;
  Size first_ = 0;
  std::vector<Size> ends_;
  bool has_run_ = false, has_new_starts_ = false;
};

}  // namespace funcrnn::in_time
