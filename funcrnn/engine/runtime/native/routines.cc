#include "routines.h"

#include <map>
#include <stdexcept>
#include <string>

namespace funcrnn {
namespace {

// Made on first use, since other files register theirs in no fixed order.
std::map<std::string_view, Routine>& routines() {
  static auto& known = *new std::map<std::string_view, Routine>;
  return known;
}

}  // namespace

RegisteredRoutine::RegisteredRoutine(std::string_view name, Routine routine) { routines()[name] = routine; }

Routine routine_named(std::string_view name) {
  const auto found = routines().find(name);
  if (found == routines().end()) throw std::runtime_error("this build has no routine named " + std::string(name));
  return found->second;
}

}  // namespace funcrnn
