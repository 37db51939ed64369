// Native routines, which generated code calls by number. ../../program/tensors.py describes the `Call` instruction.
#pragma once

#include <cstdint>
#include <string_view>

namespace funcrnn {

class Task;

// `buffers` are the call's arguments and then its results, each in row-major order. A routine fails by throwing a
// std::exception: the loop then ends, and its caller gets the message.
using Routine = void (*)(Task& task, void* const* buffers, const int64_t* settings);

// Makes a routine known when the library is loaded: `const RegisteredRoutine kEigh("eigh", eigh);`.
struct RegisteredRoutine {
  RegisteredRoutine(std::string_view name, Routine routine);
};

// Throws std::runtime_error if there is none.
Routine routine_named(std::string_view name);

}  // namespace funcrnn
