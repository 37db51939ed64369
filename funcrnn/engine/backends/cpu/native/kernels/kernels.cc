// Compiled once for each instruction set, which FUNCRNN_SET names.
#include "in_place.h"
#include "multiply.h"
#include "operations.h"

#define FUNCRNN_QUOTED(name) #name
#define FUNCRNN_NAME(name) FUNCRNN_QUOTED(name)

namespace funcrnn {
namespace {

template <class T>
constexpr Kernels kKernels = {kOperations<T>,
                              sizeof(kOperations<T>) / sizeof(RowOperation),
                              multiply<T>,
                              multiply_in_place<T>,
                              multiply_transposed<T>,
                              pack<T>,
                              pack_transposed<T>,
                              add_rows<T>};

}  // namespace

extern const InstructionSet FUNCRNN_SET;
const InstructionSet FUNCRNN_SET = {FUNCRNN_NAME(FUNCRNN_SET), kKernels<float>, kKernels<double>};

}  // namespace funcrnn
