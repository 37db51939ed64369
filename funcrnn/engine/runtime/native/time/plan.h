// A loop that is to run in parallel in time, as ../../../targets/time/call.py describes it.
#pragma once

#include <vector>

#include "../memory.h"

namespace funcrnn::in_time {

// A stream that is passed is written by one kernel and read by another, and is no buffer of the call.
enum class Role : Size { kFixed, kRead, kWritten, kPassed, kFirst, kLast, kTotal };

// An operand or a result of a kernel. One that is read or written at each step has the shape (outer, steps, inner).
// Any other has `inner` elements. The `data` of a total is in float64, whatever the kernel's own `itemsize`.
struct Array {
  Role role;
  Size itemsize, outer, inner;
  bool is_real;
  bool settles;     // Of a part of the state: no input reaches it.
  Size offset = 0;  // Of a part of the state, in a `State`.
  char* data = nullptr;
  Size first_time = 0;  // `data` starts at this step.

  bool is_stream() const { return role == Role::kRead || role == Role::kWritten || role == Role::kPassed; }
  Size bytes() const { return itemsize * inner; }
};

// The bytes of all parts of the state, one part after another.
using State = std::vector<char>;

// Steps are counted in running order, so step 0 of a loop in reverse is at the end of its arrays.
struct Steps {
  Size first, count;
};

struct Settings {
  Size steps, reverse;
  Size width;         // The chunks that one thread runs side by side.
  Size vector_bytes;  // Of the processor that the kernels were built for.
  Size block;         // The most steps that are transposed at once.
  Size threads;
  Size settling;    // The most steps that may be run one by one, in search of a cycle.
  Size probe;       // The most steps that the probe may run twice.
  Size allowance;   // The time that may be lost on a loop that does not forget, in steps of the plain loop.
  Size price;       // The time of 256 steps of `width` chunks, likewise.
  Size most_steps;  // In one round, so that what it passes on stays in the cache.
  Size forced;      // For tests: no probe, and one round that goes on until all of its chunks are proved.
};

struct Plan : Settings {
  std::vector<Array> arrays;
  Size state_bytes = 0;

  // Where these steps of a stream lie, in one of its outer rows.
  char* address(const Array& stream, Steps range, Size row) const {
    const Size time = reverse ? steps - range.first - range.count : range.first;
    return stream.data + (row * steps + time - stream.first_time) * stream.bytes();
  }
};

}  // namespace funcrnn::in_time
