// Compiled once for each instruction set, which FUNCRNN_SET names.
#include "hash.h"
#include "in_place.h"
#include "multiply.h"
#include "operations.h"

#define FUNCRNN_QUOTED(name) #name
#define FUNCRNN_NAME(name) FUNCRNN_QUOTED(name)

namespace funcrnn {
namespace {

template <class F, class S = typename F::Stored, Size kWidth = kPanelWidth<typename F::Real>>
constexpr ProductKernels kProducts = {F::kStored,
                                      1,
                                      F::kRowBytes,
                                      multiply<F>,
                                      pack<S, kWidth>,
                                      pack_transposed<S, kWidth>,
                                      F::kStored == Type::kReal ? pack<S, kWidth> : nullptr,
                                      multiply_in_place<F>,
                                      multiply_transposed<F>,
                                      nullptr,
                                      0};

template <class T, class... Narrow>
constexpr Kernels kKernels = {kOperations<T>,
                              sizeof(kOperations<T>) / sizeof(RowOperation),
                              add_rows<T>,
                              hash,
                              {&kProducts<Plain<T>>, &kProducts<Widened<Narrow>>...}};

}  // namespace

extern const InstructionSet FUNCRNN_SET;
const InstructionSet FUNCRNN_SET = {FUNCRNN_NAME(FUNCRNN_SET), kKernels<float, Bfloat16, Float16, Int8>,
                                    kKernels<double>};

}  // namespace funcrnn
