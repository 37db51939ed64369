// Compiled once for each instruction set, which FUNCRNN_SET names.
#include "in_place.h"
#include "multiply.h"

#define FUNCRNN_QUOTED(name) #name
#define FUNCRNN_NAME(name) FUNCRNN_QUOTED(name)

namespace funcrnn {
namespace {

template <class F, class T = typename F::Real, class S = typename F::Stored, Size kWidth = kPanelWidth<T>>
constexpr ProductKernels kProducts = {sizeof(T),
                                      sizeof(S),
                                      1,
                                      F::kRowBytes,
                                      multiply<F>,
                                      pack<S, kWidth>,
                                      pack_transposed<S, kWidth>,
                                      sizeof(S) == sizeof(T) ? pack<S, kWidth> : nullptr,
                                      multiply_in_place<F>,
                                      multiply_transposed<F>,
                                      nullptr,
                                      0,
                                      0};

}  // namespace

extern const InstructionSet FUNCRNN_SET;
const InstructionSet FUNCRNN_SET = {FUNCRNN_NAME(FUNCRNN_SET),
                                    {&kProducts<Plain<float>>, &kProducts<Plain<double>>, &kProducts<Widened<Bfloat16>>,
                                     &kProducts<Widened<Float16>>, &kProducts<Widened<Int8>>}};

}  // namespace funcrnn
