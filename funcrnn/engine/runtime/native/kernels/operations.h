// Every operation on rows. Python reads the names from this table, and fuses any expression that it finds here.
#pragma once

#include "rowwise.h"
#include "storage.h"

namespace funcrnn {
namespace {

#define FUNCRNN_LIBM(name) \
  each_lane(x[0], x[0], [](auto a, auto) { return V::kSingle ? __builtin_##name##f(a) : __builtin_##name(a); })

// Rare formulas get the least code, and long ones the most: they need other work to do while a result is on its way.
enum class Kind { kRare, kShort, kLong };

// Each line is: an identifier, the name, the number of sources, the kind, and the formula.
// In a name, each _ stands for the next source.
// clang-format off
#define FUNCRNN_MAPS(X)                                                                                                \
  X(Copy, "copy(_)", 1, kShort, x[0])                                                                                  \
  X(Neg, "neg(_)", 1, kShort, -x[0])                                                                                   \
  X(Abs, "abs(_)", 1, kShort, abs(x[0]))                                                                               \
  X(Sign, "sign(_)", 1, kRare, sign(x[0]))                                                                             \
  X(Floor, "floor(_)", 1, kRare, floor(x[0]))                                                                          \
  X(Ceil, "ceil(_)", 1, kRare, -floor(-x[0]))                                                                          \
  X(Sqrt, "sqrt(_)", 1, kRare, sqrt(x[0]))                                                                             \
  X(Rsqrt, "rsqrt(_)", 1, kRare, 1 / sqrt(x[0]))                                                                       \
  X(Exp, "exp(_)", 1, kLong, exp(x[0]))                                                                                \
  X(Expm1, "expm1(_)", 1, kLong, expm1(x[0]))                                                                          \
  X(Log, "log(_)", 1, kLong, log(x[0]))                                                                                \
  X(Log1p, "log1p(_)", 1, kLong, log1p(x[0]))                                                                          \
  X(Tanh, "tanh(_)", 1, kLong, tanh(x[0]))                                                                             \
  X(Logistic, "logistic(_)", 1, kLong, logistic(x[0]))                                                                 \
  X(Erf, "erf(_)", 1, kRare, erf(x[0]))                                                                                \
  X(Erfc, "erfc(_)", 1, kRare, erfc(x[0]))                                                                             \
  X(Sin, "sin(_)", 1, kRare, FUNCRNN_LIBM(sin))                                                                        \
  X(Cos, "cos(_)", 1, kRare, FUNCRNN_LIBM(cos))                                                                        \
  X(Not, "not(_)", 1, kRare, if_equal(x[0], 0, 1, 0))                                                                  \
  X(RoundBfloat16, "round_bfloat16(_)", 1, kShort, round_bfloat16(x[0]))                                               \
  X(RoundFloat16, "round_float16(_)", 1, kRare, round_float16(x[0]))                                                   \
  X(RoundFloat32, "round_float32(_)", 1, kRare, round_float32(x[0]))                                                   \
  X(Add, "add(_,_)", 2, kShort, x[0] + x[1])                                                                           \
  X(Sub, "sub(_,_)", 2, kShort, x[0] - x[1])                                                                           \
  X(Mul, "mul(_,_)", 2, kShort, x[0] * x[1])                                                                           \
  X(Div, "div(_,_)", 2, kShort, x[0] / x[1])                                                                           \
  X(Max, "max(_,_)", 2, kShort, maximum(x[0], x[1]))                                                                   \
  X(Min, "min(_,_)", 2, kShort, minimum(x[0], x[1]))                                                                   \
  X(Pow, "pow(_,_)", 2, kRare, each_lane(x[0], x[1], [](double a, double b) { return __builtin_pow(a, b); }))          \
  X(Eq, "eq(_,_)", 2, kShort, if_equal(x[0], x[1], 1, 0))                                                              \
  X(Ne, "ne(_,_)", 2, kShort, if_equal(x[0], x[1], 0, 1))                                                              \
  X(Lt, "lt(_,_)", 2, kShort, if_less(x[0], x[1], 1, 0))                                                               \
  X(Le, "le(_,_)", 2, kShort, if_at_most(x[0], x[1], 1, 0))                                                            \
  X(And, "and(_,_)", 2, kRare, x[0] * x[1])                                                                            \
  X(Or, "or(_,_)", 2, kRare, no_less(x[0], x[1]))                                                                      \
  X(Select, "select(_,_,_)", 3, kShort, if_equal(x[0], 0, x[1], x[2]))                                                 \
  X(AddAdd, "add(add(_,_),_)", 3, kShort, x[0] + x[1] + x[2])                                                          \
  X(MulAdd, "add(mul(_,_),_)", 3, kShort, fma(x[0], x[1], x[2]))                                                       \
  X(MulSub, "sub(mul(_,_),_)", 3, kShort, fma(x[0], x[1], -x[2]))                                                      \
  X(SubFrom, "sub(_,mul(_,_))", 3, kShort, fma(-x[1], x[2], x[0]))                                                     \
  X(AddMul, "mul(add(_,_),_)", 3, kShort, (x[0] + x[1]) * x[2])                                                        \
  X(SubMul, "mul(sub(_,_),_)", 3, kShort, (x[0] - x[1]) * x[2])                                                        \
  X(MulMul, "mul(mul(_,_),_)", 3, kShort, x[0] * x[1] * x[2])                                                          \
  X(TwoProducts, "add(mul(_,_),mul(_,_))", 4, kShort, fma(x[0], x[1], x[2] * x[3]))                                    \
  X(AddNeg, "add(_,neg(_))", 2, kShort, x[0] - x[1])                                                                   \
  X(NegMul, "neg(mul(_,_))", 2, kShort, -(x[0] * x[1]))                                                                \
  X(MulNeg, "mul(neg(_),_)", 2, kShort, -(x[0] * x[1]))                                                                \
  X(AddNegMul, "add(_,neg(mul(_,_)))", 3, kShort, fma(-x[1], x[2], x[0]))                                              \
  X(MulMulAdd, "add(mul(mul(_,_),_),_)", 4, kShort, fma(x[0] * x[1], x[2], x[3]))                                      \
  X(SelectEq, "select(eq(_,_),_,_)", 4, kShort, if_equal(x[0], x[1], x[3], x[2]))                                      \
  X(SelectNe, "select(ne(_,_),_,_)", 4, kShort, if_equal(x[0], x[1], x[2], x[3]))                                      \
  X(SelectLt, "select(lt(_,_),_,_)", 4, kShort, if_less(x[0], x[1], x[3], x[2]))                                       \
  X(SubExp, "exp(sub(_,_))", 2, kLong, exp(x[0] - x[1]))                                                               \
  X(AddTanh, "tanh(add(_,_))", 2, kLong, tanh(x[0] + x[1]))                                                            \
  X(AddLogistic, "logistic(add(_,_))", 2, kLong, logistic(x[0] + x[1]))
// clang-format on

#define FUNCRNN_FORMULA(Name, name, sources, kind, formula)                               \
  struct Name {                                                                           \
    static constexpr int kSources = sources, kInStep = Kind::kind == Kind::kRare ? 1 : 4; \
    static constexpr bool kLong = Kind::kind == Kind::kLong;                              \
    template <class V>                                                                    \
    static FUNCRNN_INLINE V of(const V* x) {                                              \
      return formula;                                                                     \
    }                                                                                     \
  };
FUNCRNN_MAPS(FUNCRNN_FORMULA)

#define FUNCRNN_MAP_ENTRY(Name, name, sources, ...) {name, map<T, Name>, sources},
#define FUNCRNN_STORAGE_ENTRIES(name, Format)                                          \
  {"from_" name, widen<T, Format>, 1, RowOperation::kMap, Type::k##Format}, {          \
    "to_" name, narrow<T, Format>, 1, RowOperation::kMap, Type::kReal, Type::k##Format \
  }

template <class T>
constexpr RowOperation kOperations[] = {{"repeat", repeat<T>, 1, RowOperation::kRepeat},
                                        {"reduce_max(_)", reduce<T, Max, -1, Copy>, 1, RowOperation::kReduce},
                                        {"reduce_min(_)", reduce<T, Min, 1, Copy>, 1, RowOperation::kReduce},
                                        {"reduce_add(_)", reduce<T, Add, 0, Copy>, 1, RowOperation::kReduce},
                                        {"reduce_add(neg(_))", reduce<T, Add, 0, Neg>, 1, RowOperation::kReduce},
                                        {"reduce_add(mul(_,_))", reduce<T, Add, 0, Mul>, 2, RowOperation::kReduce},
                                        FUNCRNN_STORAGE_ENTRIES("bool", Bool),
                                        FUNCRNN_STORAGE_ENTRIES("bfloat16", Bfloat16),
                                        FUNCRNN_STORAGE_ENTRIES("float16", Float16),
                                        FUNCRNN_STORAGE_ENTRIES("float32", Float32),
                                        FUNCRNN_MAPS(FUNCRNN_MAP_ENTRY)};

}  // namespace
}  // namespace funcrnn
