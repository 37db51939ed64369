// Decides how much of a loop to try in chunks. A wrong decision here costs only time, since chunks.h proves the result.
//
// A *probe* in the plain loop comes first, and tells most loops that do not forget. Then come *rounds*, each of which
// cuts some of the steps that are left into chunks. Unless the step also forgets at some places further on, a round
// stakes only what has been gained so far, plus a small allowance. So a loop that stops forgetting loses little too.
#include "rounds.h"

#include <cstring>
#include <optional>
#include <utility>

#include "chunks.h"
#include "cycle.h"
#include "in_order.h"

namespace funcrnn::in_time {
namespace {

constexpr Size kLag = 24;        // The probe's guess is the state of this many steps before.
constexpr Size kMostPasses = 6;  // Each costs a whole chunk, so more would use up a filter's usual gain.
constexpr Size kPlaces = 3, kOverlapsOfPatience = 8;  // For looking ahead.
// A chunk is at least so many times as long as the probe was, whatever the risk, or running it again would cost too
// much. A few numbers meet at about the same step in each lane, but the last lane of an LSTM took 20 times the probe.
constexpr Size kOverlapsUntried = 6, kOverlapsSmallState = 8, kOverlapsLargeState = 24, kSmallStateBytes = 32;

class Rounds {
 public:
  Rounds(Plan& plan, const Kernels& kernels, const Pool& pool)
      : plan_(plan),
        kernels_(kernels),
        pool_(pool),
        whole_(plan, kernels.whole, arena_),
        chunks_(plan, kernels.lanes, arena_),
        carried_(kernels.lanes),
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
    has_seen_forgetting_ = !carried_.have_met(guess, state_);
    const double first_gap = carried_.gap_between(guess, state_);
    for (overlap_ = 0; overlap_ < most && left() > 0;) {
      const Size steps = std::min({next_distance(overlap_, 0), round_up(most - overlap_, kTile), left()});
      whole_.rehearse({done_, steps}, guess);
      advance(steps);  // It comes second, so its outputs stay.
      overlap_ += steps;
      credit_ -= steps;
      if (carried_.have_met(guess, state_)) return true;
      // To lose all 24 of its bits in time, the gap must have lost some by now.
      if (3 * overlap_ > most && 8 * carried_.gap_between(guess, state_) > first_gap) return false;
    }
    return false;
  }

  // Whether the probe's two starts also meet at a few places further on. The outputs there are written again later.
  bool forgets_throughout() {
    const Size patience = std::min(kOverlapsOfPatience * overlap_, left() / kPlaces);
    for (Size place = kPlaces; place > 0 && has_seen_forgetting_; --place) {
      auto [one, other] = probe_starts_;
      const Size first = done_ + left() * place / kPlaces - patience;
      for (Size done = 0, steps; !carried_.have_met(one, other); done += steps) {
        steps = std::min(next_distance(done, overlap_), patience - done);
        if (!steps || credit_ < 2 * steps) return false;
        for (State* state : {&one, &other}) whole_.rehearse({first + done, steps}, *state);
        credit_ -= 2 * steps;
      }
    }
    return has_seen_forgetting_;
  }

  // The chunks of the next round, unless the plain loop would be about as quick.
  std::optional<Cut> next_cut(bool is_first) {
    const Size groups = std::clamp<Size>(left() / (plan_.width * overlap_), 1, std::min(plan_.threads, pool_.threads));
    const Size chunks = groups * plan_.width;
    const Size most_length = plan_.most_steps / chunks;
    // A round that fails has run twice.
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
    hand_out(cut);
    const Size chunks = chunks_.count(), first_pass = chunks_.run(team);
    Size reruns = 0, unmet = chunks_.count_unmet();
    for (Size pass = 2; unmet; ++pass) {
      chunks_.pass_last_states_on(pass == 2);  // A NaN seldom leaves a state again, so it is the best guess.
      reruns += chunks_.run(team);
      const Size before = std::exchange(unmet, chunks_.count_unmet());
      // A stretch that forgets nothing, such as a silence, is crossed at one chunk for each pass.
      const bool can_wait = 4 * unmet <= chunks && pass < kMostPasses && price_of(first_pass + reruns) < credit_;
      const bool is_early = reruns < 3 * overlap_;  // The chunks may be shorter than it takes to forget.
      if (2 * unmet > before && !can_wait && !is_early && !plan_.forced) break;
    }

    const Size proved = chunks_.accept_proved(state_), steps = proved * cut.length;
    if (after_) after_->run(kNoThreads, {done_, steps}, state_);
    done_ += steps;
    proved_ += steps;
    credit_ += steps - price_of(first_pass + reruns);
    if (proved == chunks && !carried_.has_nan(state_)) overlap_ = std::max(overlap_, reruns / 4);
    return proved == chunks;
  }

  // Every chunk's guess is the last true state, with the counters and the cycle moved on.
  void hand_out(Cut cut) {
    chunks_.take(done_, cut, overlap_);
    chunks_.set_start(0, state_);
    State guess = state_;
    for (Size chunk = 1; chunk < chunks_.count(); ++chunk) {
      const Size first = done_ + chunk * cut.length;
      if (ahead_) ahead_->rehearse({first - cut.length, cut.length}, guess);
      if (cycle_.is_known()) cycle_.foretell(first, guess);
      chunks_.set_start(chunk, guess);
    }

    const Size steps = chunks_.count() * cut.length;
    for (auto& [array, memory] : passed_) {
      memory.reserve(arena_, steps * array->bytes());
      array->data = memory.data;
      array->first_time = plan_.reverse ? left() - steps : done_;
    }
  }

  Plan& plan_;
  const Kernels& kernels_;
  const Pool& pool_;
  Arena arena_;
  InOrder whole_;
  Chunks chunks_;
  Carried carried_;
  Cycle cycle_;
  std::optional<InOrder> ahead_, after_;
  std::vector<std::pair<Array*, Growing>> passed_;
  State state_;  // The true state after `done_` steps.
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
