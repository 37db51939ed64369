// Moves the steps of chunks into the lanes of vectors and back, and adds up totals.
#pragma once

#include "plan.h"

namespace funcrnn::in_time {

// `width` runs of `length` elements in a stream, and the same elements as a block of the shape (length, width).
struct Transfer {
  char* runs;
  Size stride;  // From one run to the next, in bytes.
  Size ahead;   // From a run to that which will be moved next, in bytes. That one is fetched into the cache meanwhile.
  char* block;
  Size width, length;
};

using Mover = void (*)(Transfer transfer);
using Adder = void (*)(const char* terms, double* totals, Size count);

// `width` is a power of two.
Mover mover_for(Size vector_bytes, Size itemsize, Size width, bool into_block);

// For terms in float32 or float64.
Adder adder_for(Size vector_bytes, Size itemsize);

}  // namespace funcrnn::in_time
