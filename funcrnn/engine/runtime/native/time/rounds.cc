// A *round* cuts some steps into equal chunks, and runs them all at once, each from a guess. Then it runs each again
// from its predecessor's last state, until it meets its earlier run. A chunk is *proved* if its start has the very bits
// of its predecessor's last state, and that one is proved too. Only proved chunks count, and the others are run again.
//
// That is all that the result rests on. The rest of this file decides how much to try. A *probe* in the plain loop
// comes first, and tells most loops that do not forget. And unless the step also forgets at some places further on, a
// round stakes only what has been gained so far, plus a small allowance, so a loop that stops forgetting midway loses
// little too.
#include "rounds.h"

#include <cmath>
#include <cstring>
#include <deque>
#include <optional>
#include <utility>

#include "cycle.h"
#include "group.h"
#include "in_order.h"

namespace funcrnn::in_time {
namespace {

constexpr Size kTile = 16;  // Steps are transposed in whole tiles wherever possible.
constexpr Size kLag = 24;   // The probe's guess is the state of this many steps before.
constexpr Size kMostPasses = 6;
constexpr Size kPlaces = 3, kOverlapsOfPatience = 8;  // For looking ahead.
// A chunk is at least so many times as long as the probe was, whatever the risk, or running it again would cost too
// much. A few numbers meet at about the same step in each lane, but the last lane of an LSTM took 20 times the probe.
constexpr Size kOverlapsUntried = 6, kOverlapsSmallState = 8, kOverlapsLargeState = 24, kSmallStateBytes = 32;

// The distance to the next comparison of two runs. A run goes on for up to that much after it has met the other.
Size next_distance(Size done, Size overlap) { return round_up(std::max({kTile, overlap / 4, done / 3}), kTile); }

double real_at(const State& state, Size at, Size bytes) {
  if (bytes == sizeof(float)) return *reinterpret_cast<const float*>(&state[at]);
  return *reinterpret_cast<const double*>(&state[at]);
}

class Rounds {
 public:
  Rounds(Plan& plan, const Kernels& kernels, const Pool& pool)
      : plan_(plan),
        kernels_(kernels),
        pool_(pool),
        whole_(plan, kernels.whole, arena_),
        cycle_(plan),
        credit_(plan.allowance) {
    if (!kernels.ahead.arrays.empty()) ahead_.emplace(plan, kernels.ahead, arena_);
    if (!kernels.after.arrays.empty()) after_.emplace(plan, kernels.after, arena_);
    for (Array& array : plan.arrays) {
      if (array.role == Role::kPassed) passed_.push_back({&array, {}});
    }
  }

  Size run() {
    start();
    speculate();
    // Copying would slow down all the other steps, which costs more than these few do again.
    if (!proved_ && whole_.copies()) start();
    whole_.run(pool_, {done_, left()}, state_);
    for (const Array& array : plan_.arrays) {
      if (array.role == Role::kLast) std::memcpy(array.data, state_.data() + array.offset, array.bytes());
    }
    return proved_;
  }

 private:
  struct Cut {
    Size groups, length;
  };

  Size left() const { return plan_.steps - done_; }

  // The time of so many steps of a group, in steps of the plain loop.
  Size price_of(Size steps) const { return steps * plan_.price / 256; }

  void start() {
    done_ = 0;
    state_.assign(plan_.state_bytes, 0);
    for (const Array& array : plan_.arrays) {
      if (array.role == Role::kFirst) std::memcpy(state_.data() + array.offset, array.data, array.bytes());
      if (array.role == Role::kTotal) std::memset(array.data, 0, array.inner * sizeof(double));
    }
  }

  void advance(Size steps) {
    whole_.run(kNoThreads, {done_, steps}, state_);
    done_ += steps;
  }

  void speculate() {
    ThreadTeam team(pool_, plan_.threads);  // Its helpers wake up during the probe.
    if (plan_.forced) {
      const Size groups = std::min(plan_.threads, left() / plan_.width);
      if (groups) run_round(team, {groups, left() / (groups * plan_.width)});
      return;
    }
    if (!find_cycle()) return;
    // One failure is forgiven. After a NaN, or at the end of a padded row, the new guess is right for good.
    for (Size failures = 0; failures < 2 || credit_ > 0; ++failures) {
      if (!probe(failures ? std::clamp<Size>(credit_, 1, plan_.probe) : plan_.probe)) return;
      for (bool all_met = true; all_met;) {
        const std::optional<Cut> cut = next_cut(proved_ == 0);
        if (!cut) return;
        all_met = run_round(team, *cut);
      }
    }
  }

  bool find_cycle() {
    for (; !cycle_.is_known(); advance(1)) {
      if (done_ >= std::min(plan_.settling, plan_.steps)) return false;
      cycle_.observe(done_, state_);
    }
    return true;
  }

  // Whether a run from a wrong state meets the true one within about so many steps. It advances the true one.
  bool probe(Size most) {
    if (left() < kLag + 2 * kTile) return false;
    advance(kTile / 2);  // A first state may be like no later one.
    State guess = state_;
    advance(kLag);
    for (const Array* array : kernels_.ahead.arrays) {
      if (array->role == Role::kFirst) std::memcpy(&guess[array->offset], &state_[array->offset], array->bytes());
    }
    cycle_.foretell(done_, guess);
    probe_starts_ = {guess, state_};
    has_seen_forgetting_ = !have_met(guess, state_);
    const double first_gap = gap_between(guess, state_);
    for (overlap_ = 0; overlap_ < most && left() > 0;) {
      const Size steps = std::min({next_distance(overlap_, 0), round_up(most - overlap_, kTile), left()});
      whole_.rehearse({done_, steps}, guess);
      advance(steps);  // It comes second, so its outputs stay.
      overlap_ += steps;
      credit_ -= steps;
      if (have_met(guess, state_)) return true;
      // To lose all 24 of its bits in time, the gap must have lost some by now.
      if (3 * overlap_ > most && 8 * gap_between(guess, state_) > first_gap) return false;
    }
    return false;
  }

  // Whether the probe's two starts also meet at a few places further on. The outputs there are written again later.
  bool forgets_throughout() {
    const Size patience = std::min(kOverlapsOfPatience * overlap_, left() / kPlaces);
    for (Size place = kPlaces; place > 0 && has_seen_forgetting_; --place) {
      auto [one, other] = probe_starts_;
      const Size first = done_ + left() * place / kPlaces - patience;
      for (Size done = 0, steps; !have_met(one, other); done += steps) {
        steps = std::min(next_distance(done, overlap_), patience - done);
        if (!steps || credit_ < 2 * steps) return false;
        for (State* state : {&one, &other}) whole_.rehearse({first + done, steps}, *state);
        credit_ -= 2 * steps;
      }
    }
    return has_seen_forgetting_;
  }

  bool have_met(const State& a, const State& b) const {
    const std::vector<const Array*>& arrays = kernels_.lanes.arrays;
    return std::all_of(arrays.begin(), arrays.end(), [&](const Array* part) {
      return part->role != Role::kFirst ||
             !std::memcmp(a.data() + part->offset, b.data() + part->offset, part->bytes());
    });
  }

  double gap_between(const State& a, const State& b) const {
    double gap = 0;
    each_real(
        [&](Size at, Size bytes) { gap = std::max(gap, std::abs(real_at(a, at, bytes) - real_at(b, at, bytes))); });
    return gap;
  }

  // Calls visit(place in a `State`, bytes) for each real number that the chunks carry.
  template <class F>
  void each_real(F visit) const {
    for (const Array* part : kernels_.lanes.arrays) {
      if (part->role != Role::kFirst || !part->is_real) continue;
      for (Size i = 0; i < part->inner; ++i) visit(part->offset + i * part->itemsize, part->itemsize);
    }
  }

  // The chunks of the next round, unless the plain loop would be about as quick.
  std::optional<Cut> next_cut(bool is_first) {
    const Size groups = std::clamp<Size>(left() / (plan_.width * overlap_), 1, std::min(plan_.threads, pool_.threads));
    const Size chunks = groups * plan_.width;
    // A round that fails has run twice.
    const Size most_length = plan_.most_steps / chunks;
    const Size affordable = std::min(credit_ * 128 / plan_.price, most_length);
    const bool is_small = plan_.state_bytes <= kSmallStateBytes;
    const Size overlaps = is_small ? kOverlapsSmallState : kOverlapsLargeState;
    const Size longest = std::max(affordable, (has_seen_forgetting_ ? overlaps : kOverlapsUntried) * overlap_);
    Size length = left() / chunks;
    // One round is quicker than several, so it pays to look ahead before cutting it short.
    if (2 * length > 3 * longest) {
      length = is_first && forgets_throughout() ? std::min(length, std::max(longest, most_length)) : longest;
    }
    // Whole tiles, and an odd number of them: lanes that lie a multiple of 4 KB apart crowd into one set of the cache.
    if (length > 256 * kTile) length = (length / kTile - 1) / 2 * 2 * kTile + kTile;
    if (length % 256 == 0) --length;
    const Size rerun = (is_small ? 2 : 4) * overlap_;
    if (length < std::max(kTile, overlap_ / 2) || 4 * price_of(length + rerun) > 3 * chunks * length)
      return std::nullopt;
    return Cut{groups, length};
  }

  // Advances over the chunks that are proved, and says whether all are.
  bool run_round(ThreadTeam& team, Cut cut) {
    const Size chunks = cut.groups * plan_.width;
    hand_out(cut);
    const Size first_pass = run_groups(team, cut.groups);
    Size reruns = 0, unmet = count_unmet(chunks);
    for (Size pass = 2; unmet; ++pass) {
      pass_last_states_on(chunks, pass == 2);
      reruns += run_groups(team, cut.groups);
      const Size before = std::exchange(unmet, count_unmet(chunks));
      // A stretch that forgets nothing, such as a silence, is crossed at one chunk for each pass.
      const bool can_wait = 4 * unmet <= chunks && pass < kMostPasses && price_of(first_pass + reruns) < credit_;
      const bool is_early = reruns < 3 * overlap_;  // The chunks may be shorter than it takes to forget.
      if (2 * unmet > before && !can_wait && !is_early && !plan_.forced) break;
    }
    const Size proved = count_proved(chunks);
    accept(proved, cut.length);
    credit_ += proved * cut.length - price_of(first_pass + reruns);
    if (proved == chunks && !has_nan(state_)) overlap_ = std::max(overlap_, reruns / 4);
    return proved == chunks;
  }

  // Every chunk's guess is the last true state, with the counters and the cycle moved on.
  void hand_out(Cut cut) {
    std::vector<Size> ends;
    ends.reserve(32);
    for (Size end = 0; end < cut.length;)
      ends.push_back(end = std::min(end + next_distance(end, overlap_), cut.length));
    while (Size(groups_.size()) < cut.groups) groups_.emplace_back(plan_, kernels_.lanes, arena_);
    for (Size i = 0; i < cut.groups; ++i) groups_[i].take(done_ + i * plan_.width * cut.length, ends, arena_);

    const Size chunks = cut.groups * plan_.width;
    State guess = state_;
    for (Size chunk = 0; chunk < chunks; ++chunk) {
      if (ahead_ && chunk) ahead_->rehearse({done_ + (chunk - 1) * cut.length, cut.length}, guess);
      if (cycle_.is_known() && chunk) cycle_.foretell(done_ + chunk * cut.length, guess);
      group_of(chunk).set_start(chunk % plan_.width, guess);
    }
    for (auto& [array, memory] : passed_) {
      memory.reserve(arena_, chunks * cut.length * array->bytes());
      array->data = memory.data;
      array->first_time = plan_.reverse ? left() - chunks * cut.length : done_;
    }
  }

  // Gives the steps of the group that ran longest.
  Size run_groups(ThreadTeam& team, Size count) {
    std::vector<Size> steps(count);
    // A thread takes the same stretch of the arrays in both directions, and so finds what it wrote in its own cache.
    team.share(count, [&](Size i) { steps[i] = groups_[plan_.reverse ? count - 1 - i : i].run(); });
    return *std::max_element(steps.begin(), steps.end());
  }

  Group& group_of(Size chunk) { return groups_[chunk / plan_.width]; }

  const State& last_of(Size chunk) {
    last_.resize(plan_.state_bytes);
    group_of(chunk).get_last(chunk % plan_.width, last_);
    return last_;
  }

  bool follows_on(Size chunk) { return group_of(chunk).starts_from(chunk % plan_.width, last_of(chunk - 1)); }

  // A NaN seldom leaves a state again. So once one has come, it is the best guess for all the chunks that follow.
  void pass_last_states_on(Size chunks, bool spreads_nan) {
    State start(plan_.state_bytes), before(plan_.state_bytes);
    for (Size chunk = 1; chunk < chunks; ++chunk, std::swap(start, before)) {
      start = last_of(chunk - 1);
      if (spreads_nan) keep_nan(before, start);
      group_of(chunk).set_start(chunk % plan_.width, start);
    }
  }

  bool has_nan(const State& state) const {
    bool found = false;
    each_real([&](Size at, Size bytes) { found = found || std::isnan(real_at(state, at, bytes)); });
    return found;
  }

  void keep_nan(const State& from, State& to) const {
    each_real([&](Size at, Size bytes) {
      if (std::isnan(real_at(from, at, bytes))) std::memcpy(&to[at], &from[at], bytes);
    });
  }

  Size count_unmet(Size chunks) {
    Size unmet = 0;
    for (Size chunk = 1; chunk < chunks; ++chunk) unmet += !follows_on(chunk);
    return unmet;
  }

  // The first chunk started from the true state.
  Size count_proved(Size chunks) {
    Size proved = 1;
    while (proved < chunks && follows_on(proved)) ++proved;
    return proved;
  }

  void accept(Size chunks, Size length) {
    for (Size first = 0; first < chunks; first += plan_.width) {
      group_of(first).add_totals(std::min(plan_.width, chunks - first));
    }
    if (after_) after_->run(kNoThreads, {done_, chunks * length}, state_);
    group_of(chunks - 1).get_last((chunks - 1) % plan_.width, state_);
    done_ += chunks * length;
    proved_ += chunks * length;
  }

  Plan& plan_;
  const Kernels& kernels_;
  const Pool& pool_;
  Arena arena_;
  InOrder whole_;
  Cycle cycle_;
  std::optional<InOrder> ahead_, after_;
  std::deque<Group> groups_;
  std::vector<std::pair<Array*, Growing>> passed_;
  State state_, last_;  // The first is the true state after `done_` steps.
  std::pair<State, State> probe_starts_;
  Size done_ = 0, proved_ = 0;
  Size overlap_ = 0;                  // About how many steps a wrong start takes to be forgotten.
  bool has_seen_forgetting_ = false;  // Not so if the probe's guess was right from the start.
  Size credit_;                       // The time that may still be lost, in steps of the plain loop.
};

}  // namespace

Size run_loop(Plan& plan, const Kernels& kernels, const Pool& pool) {
  FlushSubnormals flush;
  return Rounds(plan, kernels, pool).run();
}

}  // namespace funcrnn::in_time
