// Runs the interpreter without XLA, for arm_check.py.
// With an argument, prints what the library offers. With none, reads a call as 64-bit words and writes its results:
// the plan's length and words, the number of arrays, and for each its type, whether it is a result, its rank and shape,
// and then an argument's bytes.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "interpreter.h"

using namespace funcrnn;

namespace {

void read_bytes(void* target, Size bytes) {
  if (std::fread(target, 1, bytes, stdin) != size_t(bytes)) std::exit(2);
}

Size read_word() {
  Size word;
  read_bytes(&word, sizeof(word));
  return word;
}

std::vector<Size> read_words() {
  std::vector<Size> words(read_word());
  for (Size& word : words) word = read_word();
  return words;
}

void describe(const InstructionSet& set) {
  std::printf("%s\n", set.name);
  for (Size i = 0; i < set.float32.operation_count; ++i) std::printf("%s ", set.float32.operations[i].name);
  std::printf("\n");
  for (int format = 0; format < kFormats; ++format) {
    if (set.float32.products[format]) std::printf("%d ", format);
  }
}

}  // namespace

int main(int count, char**) {
  if (count > 1) return describe(*instruction_set(0)), 0;
  const std::vector<Size> words = read_words();
  std::vector<Array> arrays(read_word());
  std::vector<std::vector<char>> memory;
  for (Array& array : arrays) {
    array.type = Type(read_word());
    array.writable = read_word();
    array.shape = read_words();
    Size bytes = size_of(array.type);
    for (Size size : array.shape) bytes *= size;
    array.data = memory.emplace_back(bytes).data();
    if (!array.writable) read_bytes(array.data, bytes);
  }
  interpret(decode(words.data(), words.size(), arrays), {1, [](std::function<void()>) {}});
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (arrays[i].writable) std::fwrite(memory[i].data(), 1, memory[i].size(), stdout);
  }
}
