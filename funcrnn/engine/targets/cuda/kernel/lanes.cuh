// Which row and which columns a thread holds, and how it reads its streams ahead of time.
//
// A team of BLOCKS blocks takes ROWS rows through all steps. In each block, thread `row * UNITS + unit` is a lane.
#pragma once

DEVICE int block_in_team() { return block_index() % BLOCKS; }
DEVICE int lane_row() { return smaller(thread_index() / UNITS, ROWS - 1); }
DEVICE int lane_unit() { return thread_index() % UNITS; }

// Whole warps do the lanes' work, so that they can shuffle. The surplus threads write nothing.
DEVICE bool in_lane_warp() { return LANE_THREADS == THREADS || thread_index() < LANE_THREADS; }

// A piece of WIDTH columns is dealt out to the team's blocks, SHARE columns each.
template <int WIDTH, int SHARE>
struct Spread {
  DEVICE static bool has_place() { return thread_index() < ROWS * UNITS && (SHARE == UNITS || lane_unit() < SHARE); }
  DEVICE static bool has_column() {
    return has_place() && (SHARE * BLOCKS == WIDTH || block_in_team() * SHARE + lane_unit() < WIDTH);
  }
  // Both are clamped, so that a lane with no column still reads valid memory.
  DEVICE static int unit() { return smaller(lane_unit(), SHARE - 1); }
  DEVICE static int column() { return smaller(block_in_team() * SHARE + lane_unit(), WIDTH - 1); }
};

// The position of a row at the nth step to be run, in each of the two layouts of a stream.
struct Moment {
  unsigned batch_major, time_major;
  DEVICE Moment(int row, int rows, int step, int steps) {
    step = smaller(step, steps - 1);
    const int t = REVERSE ? steps - 1 - step : step;
    batch_major = row * steps + t;
    time_major = t * rows + row;
  }
};

DEVICE unsigned long long element(unsigned row, unsigned width, unsigned column) {
  return static_cast<unsigned long long>(row) * width + column;
}

// A lane's private queue of one piece of a stream, DEPTH steps long. The hardware copies no less than four bytes, so a
// narrower element arrives inside its aligned word.
template <class T, int AT>
struct Queue {
  static constexpr int BYTES = sizeof(T) < 4 ? 4 : sizeof(T);
  static constexpr unsigned PER_WORD = BYTES / sizeof(T);

  DEVICE static int place(unsigned step) { return AT + ((step % DEPTH) * LANE_THREADS + thread_index()) * BYTES; }
  DEVICE static void request(int step, const T* stream, unsigned long long index) {
    start_copy<BYTES>(place(step), stream + (index - index % PER_WORD));
  }
  DEVICE static real take(int step, unsigned long long index) {
    return shared<T>(place(step) + unsigned(index) % PER_WORD * sizeof(T)).value();
  }
};
