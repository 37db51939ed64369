// A block of steps with the memory that it works in.
#pragma once

#include <vector>

#include "step_order.h"

namespace funcrnn {

class Workspace {
 public:
  // Each workspace has blocks of its own, and each member tiles of its own. The rest is shared with the `first`
  // workspace.
  Workspace(const Plan& plan, const Workspace* first, Arena& arena);

  const View* views(Size member) const { return views_[member]; }

  // The memory that turn k will be the first to touch, if the block has such a turn and it is little enough to fetch.
  Prefetch prefetch_for(Size k);

  Block block;

 private:
  char* base_of(const Plan& plan, size_t region, const Workspace* first, Arena& arena) const;
  void find_cold_regions(const Plan& plan);

  std::vector<View*> views_;
  std::vector<Size> cold_;
  std::vector<Size> cold_bytes_;  // Of a row of each.
  ByteRange* ranges_ = nullptr;
};

}  // namespace funcrnn
