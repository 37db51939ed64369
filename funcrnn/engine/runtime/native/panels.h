// The memory for a product's packed matrices. Weights that keep coming back are packed once, and kept between calls.
//
// XLA says nothing of where an argument came from, and reuses addresses. So weights are known by their contents: first
// by a few samples, which cost nothing and tell a training step that they have changed, and then by a fingerprint of
// every byte.
#pragma once

#include <memory>

#include "memory.h"
#include "plan.h"
#include "threads.h"

namespace funcrnn {

struct KeptPanels;

class Panels {
 public:
  Panels() = default;
  // `layout` stands for whatever else decides where each number goes.
  Panels(const Plan& plan, const Instruction& product, Size layout, Size bytes, ThreadTeam& team, Arena& arena);

  char* data() const { return data_; }
  bool packed() const { return packed_; }
  void mark_packed();

  static Size times_reused();

 private:
  std::shared_ptr<KeptPanels> kept_;  // Null if the memory is the arena's.
  char* data_ = nullptr;
  bool packed_ = false;
};

}  // namespace funcrnn
