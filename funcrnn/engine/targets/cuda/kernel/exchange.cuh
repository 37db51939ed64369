// How the blocks of a team share what their lanes have computed.
//
// Lanes write their block's part of a message to an outbox. After `sync_block`, `send` and `receive`, every block's
// inbox holds all the parts, in the order of the blocks. Each message goes once a step; `turn` counts the steps. There
// is no barrier across blocks: a block waits for the data itself.
#pragma once

enum Scope { BLOCK, CLUSTER, GRID };

// BYTES is one block's part. The inbox is INBOX_BYTES long, and stays zero beyond the last part.
template <Scope SCOPE, int BYTES, int INBOX_BYTES, int AT, int RING_AT>
struct Message;

// Two boxes alternate, so that a fast warp may write the next turn's while a slow one still reads this turn's.
template <int BYTES, int INBOX_BYTES, int AT, int RING_AT>
struct Message<BLOCK, BYTES, INBOX_BYTES, AT, RING_AT> {
  DEVICE static int outbox(unsigned turn) { return AT + turn % 2 * INBOX_BYTES; }
  DEVICE static int inbox(unsigned turn) { return outbox(turn); }
};

// A peer cannot be two turns ahead, since it needs this block's part of the turn between. So two inboxes are enough.
template <int BYTES, int INBOX_BYTES, int AT, int RING_AT>
struct Message<CLUSTER, BYTES, INBOX_BYTES, AT, RING_AT> {
  static constexpr int CHUNKS = BYTES / 16;

  DEVICE static int counter(unsigned turn) { return AT + turn % 2 * 8; }
  DEVICE static int outbox(unsigned turn) { return AT + 16 + turn % 2 * BYTES; }
  DEVICE static int inbox(unsigned turn) { return AT + 16 + 2 * BYTES + turn % 2 * INBOX_BYTES; }

  DEVICE static void open() {
    if (thread_index() < 2) create_counter(counter(thread_index()));
  }

  DEVICE static void send(unsigned turn, Chunk*) {
#pragma unroll
    for (int first = 0; first < BLOCKS * CHUNKS; first += THREADS) {
      const unsigned i = first + thread_index();
      if (first + THREADS > BLOCKS * CHUNKS && i >= BLOCKS * CHUNKS) break;
      const int byte = i % CHUNKS * 16, peer = (i / CHUNKS + block_in_team()) % BLOCKS;
      store_to_peer(peer, inbox(turn) + block_in_team() * BYTES + byte, shared<Chunk>(outbox(turn) + byte),
                    counter(turn));
    }
    if (thread_index() == THREADS - 1) expect_bytes(counter(turn), BLOCKS * BYTES);
  }

  DEVICE static void receive(unsigned turn, Chunk*) {
    for (unsigned polls = 0; !phase_has_ended(counter(turn), turn / 2 % 2); ++polls)
      if (polls == MOST_POLLS) give_up();
  }
};

// Parts go through a ring of RING_TURNS slots in global memory, in which a word of all ones has not yet been written.
// A sender blanks its slot half a ring ahead. With a fence every quarter of a ring (`end_turn`), one of the sender's
// and then one of the reader's lie between the blanking and the next poll of that slot, and likewise between the last
// poll and the blanking. A `sync_block` must follow `receive`.
constexpr unsigned BLANK = ~0u;

template <int BYTES, int INBOX_BYTES, int AT, int RING_AT>
struct Message<GRID, BYTES, INBOX_BYTES, AT, RING_AT> {
  static constexpr int CHUNKS = BYTES / 16, ROUNDS = (BLOCKS * CHUNKS + THREADS - 1) / THREADS;
  static constexpr int BATCHES = (ROUNDS + POLLS_AT_ONCE - 1) / POLLS_AT_ONCE, BATCH = (ROUNDS + BATCHES - 1) / BATCHES;

  DEVICE static int outbox(unsigned) { return AT; }
  DEVICE static int inbox(unsigned) { return AT + BYTES; }
  DEVICE static Chunk* slot(unsigned turn, Chunk* ring) {
    return ring + (turn % RING_TURNS * RING_BYTES + RING_AT) / 16;
  }
  DEVICE static bool is_blank(const Chunk& c) {
    return (c.word[0] == BLANK) | (c.word[1] == BLANK) | (c.word[2] == BLANK) | (c.word[3] == BLANK);
  }

  DEVICE static void send(unsigned turn, Chunk* ring) {
    for (int i = thread_index(); i < CHUNKS; i += THREADS) {
      Chunk c = shared<Chunk>(outbox(turn) + 16 * i);
#pragma unroll
      for (int w = 0; w < 4; ++w) c.word[w] = c.word[w] == BLANK ? BLANK >> 1 : c.word[w];  // NaN stays NaN.
      store_for_grid(slot(turn, ring) + block_in_team() * CHUNKS + i, c);
      store_for_grid(slot(turn + RING_TURNS / 2, ring) + block_in_team() * CHUNKS + i, {{BLANK, BLANK, BLANK, BLANK}});
    }
  }

  DEVICE static void receive(unsigned turn, Chunk* ring) {
#pragma unroll
    for (int batch = 0; batch < BATCHES; ++batch) {
      const int first = batch * BATCH * THREADS + thread_index();
      const Chunk* from = slot(turn, ring) + first;
      const auto exists = [&](int i) {
        return (batch * BATCH + i + 1) * THREADS <= BLOCKS * CHUNKS || first + i * THREADS < BLOCKS * CHUNKS;
      };
      Chunk c[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) c[i] = exists(i) ? load_from_grid(from + i * THREADS) : Chunk{};
      for (unsigned polls = 0;; ++polls) {
        bool missing[BATCH], any = false;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) any |= missing[i] = is_blank(c[i]);
        if (!any) break;
        if (polls == MOST_POLLS) give_up();
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          if (missing[i]) c[i] = load_from_grid(from + i * THREADS);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (exists(i)) shared<Chunk>(inbox(turn) + 16 * (first + i * THREADS)) = c[i];
    }
  }
};

DEVICE void end_turn(unsigned turn) {
  if ((turn + 1) % (RING_TURNS / 4) == 0) fence_grid();
}

DEVICE void clear_shared(int bytes) {
  for (int byte = 16 * thread_index(); byte < bytes; byte += 16 * THREADS) shared<Chunk>(byte) = Chunk{};
  sync_block();
}

// A reduction along the row. Each run of SEGMENT lanes folds by shuffles and sends one number; every lane folds those.
// A block's part holds [fold][row][segment].
template <class Message, int PART_BYTES, int INDEX, real (*OPERATION)(real, real)>
struct Fold {
  static constexpr int SEGMENTS = UNITS / SEGMENT, TERMS = BLOCKS * SEGMENTS;

  DEVICE static int place(int segment) { return ((INDEX * ROWS + lane_row()) * SEGMENTS + segment) * sizeof(real); }
  DEVICE static real term(unsigned turn, unsigned i) {
    return shared<real>(Message::inbox(turn) + i / SEGMENTS * PART_BYTES + place(i % SEGMENTS));
  }

  DEVICE static real over_segment(real x) {
#pragma unroll
    for (int distance = 1; distance < SEGMENT; distance *= 2) x = OPERATION(x, swap_with_lane(x, distance));
    return x;
  }

  DEVICE static void put(unsigned turn, real x) {
    x = over_segment(x);
    if (thread_index() < ROWS * UNITS && lane_unit() % SEGMENT == 0)
      shared<real>(Message::outbox(turn) + place(lane_unit() / SEGMENT)) = x;
  }

  DEVICE static real get(unsigned turn, real neutral) {
    constexpr int STRIDE = TERMS > 16 ? SEGMENT : 1;
    real x = neutral;
#pragma unroll
    for (int first = 0; first < TERMS; first += STRIDE) {
      const int i = first + thread_index() % STRIDE;
      if (first + STRIDE <= TERMS || i < TERMS) x = OPERATION(x, term(turn, i));
    }
    return STRIDE > 1 ? over_segment(x) : x;
  }
};
