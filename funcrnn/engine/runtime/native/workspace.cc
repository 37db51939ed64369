#include "workspace.h"

#include <numeric>

namespace funcrnn {
namespace {

// Longer ranges are fetched well enough by the processor itself.
constexpr Size kMostPrefetchBytes = 64 << 10;

Size row_bytes(const Plan& plan, const Region& region) {
  return region.array ? region.width * size_of(region.array->type) : plan.bytes(region.width);
}

// Scratch rows are whole cache lines, and never a large power of two, which would put them all in one set of the cache.
Size stride_of(const Plan& plan, const Region& region) {
  if (region.array) return row_bytes(plan, region);
  Size lines = divide_up(row_bytes(plan, region), kPanelBytes);
  return (lines % 16 ? lines : lines + 1) * kPanelBytes;
}

}  // namespace

Workspace::Workspace(const Plan& plan, const Workspace* first, Arena& arena) : block(plan, arena) {
  for (Size member = 0; member < plan.tuning.members; ++member) {
    View* views = arena.take_array<View>(plan.regions.size());
    for (int layout = 0; layout < kLayouts; ++layout) {
      if (plan.tuning.members > 1) arena.fence();
      for (size_t r = 0; r < plan.regions.size(); ++r) {
        if (int(plan.regions[r].layout) != layout) continue;
        views[r] = {base_of(plan, r, first, arena), block.index[layout], stride_of(plan, plan.regions[r])};
      }
    }
    if (plan.tuning.members > 1) arena.fence();
    views_.push_back(views);
  }
  if (plan.steps > 1) find_cold_regions(plan);
  ranges_ = arena.take_array<ByteRange>(cold_.size() * plan.tuning.rows_at_once);
  if (plan.tuning.members > 1) arena.fence();
}

// For the member whose views come next.
char* Workspace::base_of(const Plan& plan, size_t r, const Workspace* first, Arena& arena) const {
  const Region& region = plan.regions[r];
  if (region.array) return region.array->data;
  if (first && region.layout != Layout::kBlock) return first->views_[views_.size()][r].base;
  if (!views_.empty() && region.layout != Layout::kTile) return views_[0][r].base;
  Size rows = region.layout == Layout::kTile   ? plan.tuning.tile_rows
              : region.layout == Layout::kSlot ? plan.tuning.rows_at_once
                                               : plan.tuning.block_rows;
  return arena.take(rows * stride_of(plan, region));
}

// Streams come from memory. In a pipeline, blocks come from another core's cache.
void Workspace::find_cold_regions(const Plan& plan) {
  std::vector<bool> used(plan.regions.size());
  for (Phase phase : {kLoop, plan.tuning.pipelined ? kLoop : kAfter}) {
    for (const Instruction& instruction : plan.phases[phase]) {
      for (const Operand& operand : instruction.operands) used[operand.region] = true;
    }
  }
  for (size_t r = 0; r < plan.regions.size(); ++r) {
    const Region& region = plan.regions[r];
    if (!used[r] || !(region.is_stream() || (plan.tuning.pipelined && region.layout == Layout::kBlock))) continue;
    cold_.push_back(r);
    cold_bytes_.push_back(row_bytes(plan, region));
  }
  if (std::accumulate(cold_bytes_.begin(), cold_bytes_.end(), Size{0}) > kMostPrefetchBytes / plan.tuning.rows_at_once)
    cold_.clear();
}

Prefetch Workspace::prefetch_for(Size k) {
  if (k >= block.turns) return {};
  ByteRange* next = ranges_;
  for (size_t c = 0; c < cold_.size(); ++c) {
    const View view = views_[0][cold_[c]];
    for (Size row = block.turn(k).begin, end = block.turn(k).end; row < end; ++row)
      *next++ = {view.row(row), cold_bytes_[c]};
  }
  return {ranges_, next - ranges_};
}

}  // namespace funcrnn
