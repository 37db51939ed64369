// Supplies the one built-in function that GCC lacks before version 9. It is included ahead of every source.
#pragma once

template <class To, class From>
static inline __attribute__((always_inline)) To funcrnn_convert_lanes(From from) {
  To to;
  for (unsigned lane = 0; lane < sizeof from / sizeof from[0]; ++lane) to[lane] = from[lane];
  return to;
}

#define __builtin_convertvector(from, ...) funcrnn_convert_lanes<__VA_ARGS__>(from)
