#include "plan.h"

#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace funcrnn {
namespace {

// Small enough that no product of sizes overflows.
constexpr Size kMostColumns = Size{1} << 28, kMostRows = Size{1} << 40, kMostBlockRows = 1 << 12, kMostThreads = 1 << 8;

void require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

bool has_shape(const Array& array, std::initializer_list<Size> shape) {
  return std::equal(shape.begin(), shape.end(), array.shape.begin(), array.shape.end());
}

class Decoder {
 public:
  Decoder(const int64_t* words, Size count, const std::vector<Array>& arrays)
      : next_(words), end_(words + count), arrays_(arrays) {}

  Plan plan() && {
    header();
    plan_.regions.resize(length());
    for (Region& region : plan_.regions) region = read_region();
    plan_.active = read_active();
    for (std::vector<Instruction>& phase : plan_.phases) {
      phase.resize(length());
      for (Instruction& instruction : phase) {
        instruction = read_instruction();
        require(instruction.kind != Instruction::kOuterProducts || &phase == &plan_.phases[kAfter],
                "outer products come after the loop");
      }
    }
    require(next_ == end_, "words follow the end of the plan");
    return std::move(plan_);
  }

 private:
  Size word(Size least, Size most, const char* what) {
    require(next_ != end_, "the plan ends early");
    Size value = *next_++;
    if (value >= least && value <= most) return value;
    throw std::invalid_argument(std::string(what) + " must be from " + std::to_string(least) + " to " +
                                std::to_string(most) + ", but is " + std::to_string(value));
  }

  bool flag() { return word(0, 1, "a flag"); }
  Size length() { return word(0, end_ - next_, "the length of a list"); }
  const Array& array() { return arrays_[word(0, Size(arrays_.size()) - 1, "an array's number")]; }
  Type resolved(Type type) const { return type == Type::kReal ? plan_.real : type; }

  void header() {
    const InstructionSet* set = instruction_set(word(0, 255, "the instruction set"));
    require(set, "this processor lacks the instruction set");
    plan_.real = flag() ? Type::kFloat64 : Type::kFloat32;
    plan_.kernels = plan_.real == Type::kFloat64 ? &set->float64 : &set->float32;
    plan_.rows = word(1, kMostRows, "the number of rows");
    plan_.steps = word(1, kMostRows / plan_.rows, "the number of steps");
    plan_.reverse = flag();
    Tuning& tuning = plan_.tuning;
    tuning.groups = word(1, std::min(plan_.rows, kMostThreads), "groups");
    tuning.members = word(1, kMostThreads, "members");
    tuning.pipelined = flag();
    tuning.rows_at_once = word(1, kMostBlockRows, "rows_at_once");
    tuning.block_rows = word(tuning.rows_at_once, kMostBlockRows, "block_rows");
    tuning.tile_rows = word(1, kMostBlockRows, "tile_rows");
  }

  Region read_region() {
    Layout layout = Layout(word(0, kLayouts - 1, "a layout"));
    Size width = word(1, kMostColumns, "a region's width"), rows = plan_.rows, steps = plan_.steps;
    if (layout >= Layout::kTile) return {layout, width, nullptr};
    const Array& held = array();
    bool fits = layout == Layout::kShared      ? has_shape(held, {width})
                : layout == Layout::kPerRow    ? has_shape(held, {rows, width})
                : layout == Layout::kTimeMajor ? has_shape(held, {steps, rows, width})
                                               : has_shape(held, {rows, steps, width});
    require(fits, "an array has the wrong shape");
    return {layout, width, &held};
  }

  const Region* read_active() {
    Size index = word(-1, Size(plan_.regions.size()) - 1, "the region of active steps");
    if (index < 0) return nullptr;
    const Region& region = plan_.regions[index];

    require(region.is_stream() && region.width == 1 && region.array->type == Type::kBool && !region.array->writable,
            "active steps must be a boolean input stream of width 1");
    return &region;
  }

  Operand operand(Size width, bool written = false, Type type = Type::kReal) {
    Size index = word(0, Size(plan_.regions.size()) - 1, "a region's number");
    const Region& region = plan_.regions[index];
    Size column = word(0, region.width - width, "an operand's first column");
    require((region.array ? region.array->type : plan_.real) == resolved(type), "an array has the wrong type");
    require(!written || !region.array || region.array->writable, "an argument cannot be written to");
    return {index, column * size_of(resolved(type))};
  }

  const ProductKernels* format() {
    const ProductKernels* kernels = plan_.kernels->products[word(0, kFormats - 1, "a format")];
    require(kernels, "this processor lacks the format");
    return kernels;
  }

  const float* scales(Size width) {
    const Array& vector = array();
    require(vector.type == Type::kFloat32 && vector.shape.size() == 1, "scales must be a float32 vector");
    return reinterpret_cast<const float*>(vector.data) + word(0, vector.shape[0] - width, "the first scale");
  }

  Matrix matrix(Size width, bool written, Type type) {
    Matrix read = {&array(), flag()};
    Size depth = word(1, kMostColumns, "a factor's width");
    require(read.transposed ? has_shape(*read.array, {width, depth}) : has_shape(*read.array, {depth, width}),
            "a matrix has the wrong shape");
    require(read.array->type == resolved(type), "a matrix has the wrong type");
    require(read.array->writable == written && !(written && read.transposed), "a sum is a result, and a factor is not");
    if (type == Type::kInt8 && flag()) read.scales = scales(width);
    return read;
  }

  Instruction read_instruction() {
    Instruction read = {};
    read.kind = Instruction::Kind(word(0, Instruction::kNarrow, "an instruction's kind"));
    read.width = word(1, kMostColumns, "an instruction's width");
    read.number = plan_.instruction_count++;
    if (read.kind == Instruction::kRowwise) {
      read_rowwise(read);
    } else if (read.kind == Instruction::kTotal) {
      read_total(read);
    } else if (read.kind == Instruction::kNarrow) {
      read_narrow(read);
    } else {
      read_products(read);
    }
    return read;
  }

  void read_rowwise(Instruction& read) {
    const Kernels& kernels = *plan_.kernels;
    const RowOperation& operation = kernels.operations[word(0, kernels.operation_count - 1, "an operation")];
    read.run = operation.run;
    read.operands.reserve(operation.sources + 1);
    read.operands.push_back(operand(operation.shape == RowOperation::kReduce ? 1 : read.width, true, operation.target));
    for (int s = 0; s < operation.sources; ++s) {
      read.operands.push_back(
          operand(operation.shape == RowOperation::kRepeat ? 1 : read.width, false, operation.source));
    }
  }

  void read_narrow(Instruction& read) {
    const ProductKernels& kernels = *format();
    require(kernels.narrow, "the format takes real numbers");
    read.kind = Instruction::kRowwise;
    read.run = kernels.narrow;
    read.operands = {operand(kernels.panel_rows(read.width) + kernels.trailer, true), operand(read.width)};
  }

  void read_total(Instruction& read) {
    read.operands = {operand(read.width)};
    const Array& result = array();
    require(result.writable && result.type == plan_.real && has_shape(result, {read.width}),
            "a total must be a result as wide as its terms");
    read.matrices = {{&result, false}};
  }

  void read_products(Instruction& read) {
    bool product = read.kind == Instruction::kProduct;
    const ProductKernels& kernels = *(read.format = format());
    require(product || kernels.pack_reals, "the format has no outer products");
    read.operands = {operand(read.width, product)};
    read.matrices.resize(length());
    require(!read.matrices.empty(), "a product needs a term");
    for (Matrix& each : read.matrices) {
      each = matrix(read.width, !product, product ? kernels.stored : Type::kReal);
      read.operands.push_back(operand(product ? kernels.panel_rows(each.depth()) + kernels.trailer : each.depth()));
    }
    read.packs = product && flag();
    require(!product || read.packs || kernels.multiply_in_place, "the format must be packed");
    if (product && flag()) read.operands.push_back(operand(read.width));
  }

  const int64_t *next_, *end_;
  const std::vector<Array>& arrays_;
  Plan plan_ = {};
};

}  // namespace

Size size_of(Type type) {
  return type == Type::kBool || type == Type::kInt8 ? 1 : type == Type::kFloat64 ? 8 : type == Type::kFloat32 ? 4 : 2;
}

Plan decode(const int64_t* words, Size count, const std::vector<Array>& arrays) {
  return Decoder(words, count, arrays).plan();
}

}  // namespace funcrnn
