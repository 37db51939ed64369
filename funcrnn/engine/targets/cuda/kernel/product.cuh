// A block's columns of `operand @ matrix`, with its weights held on the chip for the whole loop.
//
// The operand is a message of [chunk][row] with 16 bytes each. The workers form GROUPS groups of ACROSS columns (or
// tiles of 16), times SPLITS shares of CHUNKS chunks. They leave [split][row][PITCH] partial sums, which the lanes add.
#pragma once

DEVICE int worker_index() { return thread_index() - FIRST_WORKER; }

// The first IN_REGISTERS of a worker's SLOTS chunks of weights are in registers, and the rest in shared memory.
template <int WORKERS, int SLOTS, int IN_REGISTERS, int AT>
struct Weights {
  Chunk held[IN_REGISTERS ? IN_REGISTERS : 1];

  DEVICE static bool is_worker() { return WORKERS == THREADS || unsigned(worker_index()) < WORKERS; }
  DEVICE static Chunk& spilled(int slot) {
    return shared<Chunk>(AT + 16 * ((slot - IN_REGISTERS) * WORKERS + worker_index()));
  }
  DEVICE Chunk operator[](int slot) const { return slot < IN_REGISTERS ? held[slot] : spilled(slot); }

  DEVICE void load(const Chunk* packed) {
    if (!is_worker()) return;
    packed += block_in_team() * SLOTS * WORKERS + worker_index();
#pragma unroll
    for (int slot = 0; slot < IN_REGISTERS; ++slot) held[slot] = packed[slot * WORKERS];
    for (int slot = IN_REGISTERS; slot < SLOTS; ++slot) spilled(slot) = packed[slot * WORKERS];
  }
};

// The lanes' side of a product.
template <class Message, class Element, int SPLITS, int PITCH, int AT>
struct Ends {
  static constexpr int PER_CHUNK = 16 / sizeof(Element);

  DEVICE static real& partial(int split, int row, int column) {
    return shared<real>(AT + ((split * ROWS + row) * PITCH + column) * sizeof(real));
  }

  // Padding is sent as zero, since its weights of zero would not cancel a NaN.
  template <class Spread>
  DEVICE static void put(unsigned turn, int offset, real x) {
    const unsigned k = lane_unit();
    const int chunk = (offset / PER_CHUNK + k / PER_CHUNK) * ROWS + lane_row();
    if (Spread::has_place())
      shared<Element>(Message::outbox(turn) + 16 * chunk + k % PER_CHUNK * sizeof(Element)) =
          Element::of(Spread::has_column() ? x : 0);
  }

  template <class Spread>
  DEVICE static real get(int offset) {
    real terms[SPLITS];
#pragma unroll
    for (int split = 0; split < SPLITS; ++split) terms[split] = partial(split, lane_row(), offset + Spread::unit());
#pragma unroll
    for (int stride = 1; stride < SPLITS; stride *= 2)
#pragma unroll
      for (int split = 0; split + stride < SPLITS; split += 2 * stride) terms[split] += terms[split + stride];
    return terms[0];
  }
};

DEVICE float number_in(const Chunk& c, int i, float) { return as_float(c.word[i]); }
DEVICE double number_in(const Chunk& c, int i, double) { return as_double(c.word[2 * i], c.word[2 * i + 1]); }

// On the plain arithmetic units, TOGETHER rows at a time. For a row or two this is faster than the tensor cores.
template <int GROUPS, int ACROSS, int SPLITS, int CHUNKS, int TOGETHER, class Ends, class Weights>
DEVICE void multiply_plainly(int inbox, const Weights& weights) {
  if (!Weights::is_worker()) return;
  constexpr int CHAINS = TOGETHER * ACROSS < 4 ? 2 : 1;
  const int group = unsigned(worker_index()) % GROUPS, split = unsigned(worker_index()) / GROUPS;
#pragma unroll 1
  for (int first = 0; first < ROWS; first += TOGETHER) {
    real sum[TOGETHER][ACROSS][2] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      Chunk x[TOGETHER];
#pragma unroll
      for (int r = 0; r < TOGETHER; ++r)
        x[r] = shared<Chunk>(inbox + 16 * ((chunk * SPLITS + split) * ROWS + first + r));
#pragma unroll
      for (int a = 0; a < ACROSS; ++a) {
        const Chunk w = weights[chunk * ACROSS + a];
#pragma unroll
        for (int i = 0; i < Ends::PER_CHUNK; ++i)
#pragma unroll
          for (int r = 0; r < TOGETHER; ++r)
            sum[r][a][i % CHAINS] += number_in(x[r], i, real()) * number_in(w, i, real());
      }
    }
#pragma unroll
    for (int r = 0; r < TOGETHER; ++r)
#pragma unroll
      for (int a = 0; a < ACROSS; ++a)
        Ends::partial(split, first + r, a * GROUPS + group) = CHAINS == 1 ? sum[r][a][0] : sum[r][a][0] + sum[r][a][1];
  }
}

// On the tensor cores, eight rows at a time. The weights are the 16 × k operand, so that few rows waste little.
template <int GROUPS, int ACROSS, int SPLITS, int CHUNKS, void (*MMA)(float (&)[4], const Chunk&, unsigned, unsigned),
          class Ends, class Weights>
DEVICE void multiply_on_tensor_cores(int inbox, const Weights& weights) {
  if (!Weights::is_worker()) return;
  constexpr int CHAINS = ACROSS < 3 ? 2 : 1;
  const unsigned lane = thread_index() % 32, warp = unsigned(worker_index()) / 32;
  const int group = warp % GROUPS, split = warp / GROUPS;
#pragma unroll 1
  for (int first = 0; first < ROWS; first += 8) {
    const int row = smaller(first + lane % 8, ROWS - 1);
    float sum[ACROSS][2][4] = {};
#pragma unroll
    for (int quad = 0; quad < CHUNKS / 4; ++quad) {
      const Chunk x = load_fragments(inbox + 16 * ((4 * (quad * SPLITS + split) + lane / 8) * ROWS + row));
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int a = 0; a < ACROSS; ++a)
          MMA(sum[a][half % CHAINS], weights[(2 * quad + half) * ACROSS + a], x.word[2 * half], x.word[2 * half + 1]);
    }
#pragma unroll
    for (int a = 0; a < ACROSS; ++a)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = first + lane % 4 * 2 + i % 2, column = (group * ACROSS + a) * 16 + i / 2 * 8 + lane / 4;
        if (ROWS % 8 == 0 || r < ROWS)
          Ends::partial(split, r, column) = CHAINS == 1 ? sum[a][0][i] : sum[a][0][i] + sum[a][1][i];
      }
  }
}
