#include "interpreter.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "row_group.h"

namespace funcrnn {
namespace {

std::vector<Product> lay_out_products(const Plan& plan, ThreadTeam& team, Arena& arena) {
  std::vector<Product> products(plan.instruction_count);
  for (int phase = 0; phase < kPhases; ++phase) {
    Size usual_rows = phase == kLoop ? plan.tuning.rows_at_once : plan.tuning.block_rows;
    for (const Instruction& instruction : plan.phases[phase]) {
      if (instruction.kind == Instruction::kProduct)
        products[instruction.number] = Product(plan, instruction, usual_rows, team, arena);
    }
  }
  return products;
}

}  // namespace

void interpret(const Plan& plan, const Pool& pool) {
  FlushSubnormals flush;
  const Size group_count = plan.tuning.groups, members = plan.tuning.members;
  const Size team_size = plan.tuning.threads();
  ThreadTeam team(pool, team_size);  // First, so that its helpers wake up meanwhile.
  std::vector<std::unique_ptr<ThreadTeam>> group_teams;
  for (Size g = 0; group_count > 1 && g < group_count; ++g)
    group_teams.push_back(std::make_unique<ThreadTeam>(pool, members));

  Arena arena;
  std::vector<Product> products = lay_out_products(plan, team, arena);
  std::vector<RowGroup> groups;
  groups.reserve(group_count);
  std::vector<const Sums*> sums;
  for (std::vector<Row>& rows : split_rows(plan)) {
    if (group_count > 1) arena.fence();
    sums.push_back(&groups.emplace_back(plan, products, std::move(rows), sums.empty(), arena).sums());
  }

  if (std::any_of(products.begin(), products.end(), std::mem_fn(&Product::needs_packing))) {
    team.share(team_size, [&](Size piece) {
      for (const Product& product : products) product.pack({piece, team_size});
    });
    for (Product& product : products) product.mark_packed();
  }
  std::vector<std::atomic<bool>> running(group_count);
  team.share(group_count, [&](Size g) {
    if (group_count == 1) return groups[g].run(team);
    running[g] = true;
    groups[g].run(*group_teams[g]);
    group_teams[g]->dismiss();
    // Cores differ in speed, most of all when they are shared, and ragged rows differ in length.
    for (Size i = 1; members == 1 && group_count <= pool.threads && i < group_count; ++i) {
      if (running[(g + i) % group_count]) group_teams[(g + i) % group_count]->lend_this_thread();
    }
  });
  team.share(team_size, [&](Size piece) { Sums::gather(plan, sums, {piece, team_size}); });
}

}  // namespace funcrnn
