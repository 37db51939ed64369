#pragma once

#include "plan.h"
#include "threads.h"

namespace funcrnn {

// Runs a plan to its end. The results do not depend on how many of the pool's threads come to help.
void interpret(const Plan& plan, const Pool& pool);

}  // namespace funcrnn
