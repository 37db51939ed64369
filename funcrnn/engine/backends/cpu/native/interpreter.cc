#include "interpreter.h"

#include <atomic>
#include <memory>
#include <vector>

#include "group.h"

namespace funcrnn {
namespace {

std::vector<Product> lay_out_products(const Plan& plan, Arena& arena) {
  std::vector<Product> products(plan.instruction_count);
  for (int phase = 0; phase < kPhases; ++phase) {
    Size usual_rows = phase == kLoop ? plan.tuning.rows_at_once : plan.tuning.block_rows;
    for (const Instruction& instruction : plan.phases[phase]) {
      if (instruction.kind == Instruction::kProduct)
        products[instruction.number] = Product(plan, instruction, usual_rows, arena);
    }
  }
  return products;
}

Size stream_bytes(const Plan& plan) {
  Size bytes = 0;
  for (const Region& region : plan.regions) {
    if (region.is_stream()) bytes += plan.rows * plan.steps * region.width * size_of(region.array->type);
  }
  return bytes;
}

}  // namespace

void interpret(const Plan& plan, const Pool& pool) {
  FlushSubnormals flush;
  const Size group_count = plan.tuning.groups, members = plan.tuning.members;
  const Size crew_size = group_count > 1 ? group_count : members;
  Crew crew(pool, crew_size);  // First, so that its helpers wake up meanwhile.
  std::vector<std::unique_ptr<Crew>> group_crews;
  for (Size g = 0; group_count > 1 && g < group_count; ++g)
    group_crews.push_back(std::make_unique<Crew>(pool, members));

  Arena arena;
  std::vector<Product> products = lay_out_products(plan, arena);
  std::vector<Group> groups;
  groups.reserve(group_count);
  std::vector<const Sums*> sums;
  for (std::vector<Row>& rows : deal_rows(plan)) {
    if (group_count > 1) arena.fence();
    sums.push_back(&groups.emplace_back(plan, products, std::move(rows), sums.empty(), arena).sums());
  }

  expect_to_reuse(arena.taken() + stream_bytes(plan));

  crew.share(crew_size, [&](Size piece) {
    for (const Product& product : products) product.pack({piece, crew_size});
  });
  std::vector<std::atomic<bool>> running(group_count);
  crew.share(group_count, [&](Size g) {
    if (group_count == 1) return groups[g].run(crew);
    running[g] = true;
    groups[g].run(*group_crews[g]);
    group_crews[g]->dismiss();
    // Cores differ in speed, most of all when they are shared, and ragged rows differ in length.
    for (Size i = 1; members == 1 && group_count <= pool.threads && i < group_count; ++i) {
      if (running[(g + i) % group_count]) group_crews[(g + i) % group_count]->join_as_guest();
    }
  });
  crew.share(crew_size, [&](Size piece) { Sums::gather(plan, sums, {piece, crew_size}); });
}

}  // namespace funcrnn
