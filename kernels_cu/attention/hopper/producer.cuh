// The producer: finds the block's items, and fills the rings with their queries, keys and values.
#pragma once
#include "attention/hopper/pipeline.cuh"

// Where a tile of keys or values comes from.
struct Source {
  int sequence, origin, head, first_key;  // `origin` is the row of the sequence's key 0
  Range seen;

  // The page and the row of a run of keys that lie together. The page is -1 if no query sees them, or if it is bad.
  __device__ Vec<int, 2> locate(const Keys& keys, u32 key, int count) const {
    if (seen.common({int(key), int(key) + count}).is_empty()) return {-1, 0};
    if (PAGE_SIZE == 0) return {sequence, int(origin + key)};
    const Page page = keys.table(sequence, key / PAGE);
    return {keys.accepts(page, sequence, key, true) ? int(page) : -1, int(origin + key % PAGE)};
  }
};

__device__ inline u32 producer_thread() { return threadIdx.x - TEAM_THREADS; }

// A tile on its way, by the TMA, which gives zeros for page -1. A box is one panel of BOX_KEYS keys, and warps take
// turns at the boxes, since each can start only one at a time.
template <class Tile> struct BoxFetch {
  static constexpr int ARRIVALS = PRODUCER_WARPS;
  const TensorMap<4>& map;
  const u32 box = producer_thread() % 32 * PRODUCER_WARPS + producer_thread() / 32;
  const u32 row = box / Tile::PANELS * BOX_KEYS, panel = box % Tile::PANELS;
  Coordinates<4> corner;

  template <class Array>
  __device__ BoxFetch(const Keys& keys, const Array&, const TensorMap<4>& map, const Source& from) : map(map) {
    const Vec<int, 2> place = row < TILE ? from.locate(keys, from.first_key + row, BOX_KEYS) : Vec<int, 2>{};
    corner = {int(64 * panel), from.head, place[1], place[0]};
  }

  __device__ void finish(Tile& tile, Barrier& filled) const {
    __syncwarp();  // or else a lane without a box could fall a whole phase behind
    if (box < PRODUCER_WARPS) filled.arrive_and_expect(box == 0 ? sizeof(Tile) : 0);
    if (row < TILE) map.copy(tile.chunks[panel][row], filled, corner);
  }
};

// The same by the threads, for small pages, odd strides and FP8, which widens to Operand on its way through registers.
// Eight threads share a row, and what no query sees becomes zeros.
template <class Tile, class Stored, class Operand, int SIZE> struct RowFetch {
  static constexpr int ARRIVALS = PRODUCER_THREADS + 1, OWN_ROWS = TILE / 16;
  static constexpr int RUN = PAGE_SIZE % OWN_ROWS ? 1 : OWN_ROWS;  // of a thread's rows, those that lie together
  const u32 top = producer_thread() / 8 * OWN_ROWS, own = threadIdx.x % 8;
  const KeyArray<Stored>& array;
  const Source& from;
  Vec<int, 2> places[OWN_ROWS / RUN];
  uint2 codes[OWN_ROWS][Tile::PANELS];

  __device__ RowFetch(const Keys& keys, const KeyArray<Stored>& array, const TensorMap<4>&, const Source& from)
      : array(array), from(from) {
#pragma unroll
    for (int run = 0; run < OWN_ROWS / RUN; ++run)
      places[run] = from.locate(keys, from.first_key + top + run * RUN, RUN);
    if constexpr (is_same<Stored, Fp8>)
      for_each_chunk([&](int i, int panel, const Stored* chunk, bool wanted) {
        codes[i][panel] = wanted ? *reinterpret_cast<const uint2*>(chunk) : uint2{};
      });
  }

  template <class Visit> __device__ void for_each_chunk(Visit visit) const {
    const Stored* row;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i, row += array.rows.stride[1]) {
      const Vec<int, 2>& place = places[i / RUN];
      if (i % RUN == 0) row = array.rows.row(u32(greater(place[0], 0)), u32(place[1]), u32(from.head)) + 8 * own;
      const bool wanted = place[0] >= 0 && from.seen.holds(from.first_key + top + i);
#pragma unroll
      for (int panel = 0; panel < Tile::PANELS; ++panel)
        visit(i, panel, row + 64 * panel, wanted && (64 * panel + 64 <= SIZE || 64 * panel + 8 * own < SIZE));
    }
  }

  __device__ void finish(Tile& tile, Barrier& filled) const {
    for_each_chunk([&](int i, int panel, const Stored* chunk, bool wanted) {
      uint4& target = tile.at(panel, 0, top + i, own);
      if constexpr (is_same<Stored, Fp8>) {
        const Vec<uint2, 2> halves{fp8x4_to_half4(codes[i][panel].x), fp8x4_to_half4(codes[i][panel].y)};
        if constexpr (is_same<Operand, Half>) target = bit_cast<uint4>(halves);
        else target = bit_cast<uint4>(narrow<Operand>(widen<float>(bit_cast<Vec<Half, 8>>(halves))));
      } else {
        copy_async<16, false>(&target, chunk, wanted);
      }
    });
    is_same<Stored, Fp8> ? filled.arrive() : filled.arrive_after_copies();
    filled.arrive_if(producer_thread() == 0);  // for the step, which the arrival of its copies would not publish
  }
};

template <bool BOXES, class Tile, class Stored, class Operand, int SIZE> struct FetchOf {
  using Type = BoxFetch<Tile>;
};
template <class Tile, class Stored, class Operand, int SIZE> struct FetchOf<false, Tile, Stored, Operand, SIZE> {
  using Type = RowFetch<Tile, Stored, Operand, SIZE>;
};
using KeyFetch = FetchOf<(BOX_KEYS > 0), KeyTile, KeyStored, Data, HEAD_SIZE>::Type;
using ValueFetch = FetchOf<(BOX_KEYS > 0), ValueTile, ValueStored, SumOperand, VALUE_SIZE>::Type;

__device__ inline Coordinates<5> queries_of(const Item& item, int head, int panel) {
  const Sequence& sequence = item.sequence;
  return {64 * panel, 0, head, sequence.first_query + item.query_of(0), QUERY_OFFSETS ? 0 : sequence.index};
}

// All items of a few heads come before any of the next, so that the keys in use fit the L2 cache.
__device__ inline Team team_of(const Params& p, u32 index) {
  const u32 heads = p.section_heads, section = index / (p.work.teams * heads);
  return Team(index / heads - section * p.work.teams, section * heads + index % heads);
}

// Has the L2 cache fetch what the block will likely start with, before the PDL wait. A wrong guess only costs time.
__device__ inline void prefetch_first_step(const Params& p) {
  const Team team = team_of(p, blockIdx.x);
  const Share share = reinterpret_cast<const Work<true>&>(p.work).share_of(team.number);
  if (share.tiles == 0 || threadIdx.x % 32 > 0) return;
  const Item item(share.sequence, share.item);
  for (int panel = 0; panel < QueryTile::PANELS; ++panel) p.query_map.prefetch(queries_of(item, team.head, panel));
  if constexpr (BOX_KEYS > 0 && PAGE_SIZE == 0) {
    const int first = p.work.keys_of(item, share.first, share.first + 1).first / TILE * TILE;
    const Sequence& sequence = share.sequence;
    Coordinates<4> at{0, team.head / HEAD_COPIES, sequence.first_key + first, KEY_OFFSETS ? 0 : sequence.index};
    for (at[0] = 0; at[0] < HEAD_SIZE; at[0] += 64) p.key_map.prefetch(at);
    for (at[0] = 0; at[0] < VALUE_SIZE; at[0] += 64) p.value_map.prefetch(at);
  }
}

struct Producer {
  const Params& p;
  Shared& shared;
  u32 steps = 0, tasks = 0;  // so far
  Source previous = {};

  __device__ static bool leads() { return producer_thread() == 0; }

  __device__ __forceinline__ void load_queries(const Task& task) {
    const Item& item = task.item;
    if (leads()) {
      Barrier& filled = shared.query_ring.wait_until_empty(tasks);
      filled.arrive_and_expect(QueryTile::PANELS * ROWS * 128);
#pragma unroll
      for (int panel = 0; panel < QueryTile::PANELS; ++panel)
        p.query_map.copy(shared.queries[tasks % QUERY_STAGES].chunks[panel], filled,
                         queries_of(item, task.head, panel));
    }
    __syncwarp();
    ++tasks;
  }

  __device__ __forceinline__ void finish_values(const ValueFetch& values) {
    if (steps > 0) values.finish(shared.values[(steps - 1) % STAGES], shared.value_ring.wait_until_empty(steps - 1));
  }

  // A step's keys, and the values of the step before, which the consumers need at the same time.
  __device__ __forceinline__ void load_step(const Source& source, const Step& step) {
    const KeyFetch keys(p.keys, p.keys.keys, p.key_map, source);
    const ValueFetch values(p.keys, p.keys.values, p.value_map, previous);
    Barrier& filled = shared.key_ring.wait_until_empty(steps);
    if (leads()) shared.step(steps) = step;
    keys.finish(shared.keys[steps % STAGES], filled);
    finish_values(values);
    previous = source, ++steps;
  }

  // Tiles [first, end) of an item. If it sees none of them, it gets one step that is all masked, to store its zeros.
  __device__ __forceinline__ void produce(const Team& team, const Item& item, u32 first, u32 end, bool whole) {
    const Mask& mask = p.work.mask;
    const Sequence& sequence = item.sequence;
    const Range unmasked = mask.keys_of_all(sequence, item.query_of(0), item.query_of(ROWS));
    const Range seen = mask.keys_of(sequence, 0, sequence.queries - 1);
    const float factor = p.scoring.factor(p.keys.keys.scale(team.head)), value_scale = p.keys.values.scale(team.head);
    Step step{OPENS, 0, {{item, team.number, u32(team.head), first == 0, value_scale}, seen, factor}};
    // With one buffer, the queries have to wait for the end of the previous item, and the keys should not wait as well.
    if (QUERY_STAGES > 1) load_queries(step.task);

    Tiles tiles(p.flashmask, item, team.head, p.work.keys_of(item, first, end));
    do {
      step.first_key = tiles.more() ? tiles.first_key() : NEVER;
      const Range keys{step.first_key, step.first_key + TILE};
      step.flags |= (unmasked.holds(keys) ? 0 : MASKED) | (tiles.is_partly_hidden() ? PARTLY_HIDDEN : 0) |
                    (BOX_KEYS && !seen.holds(keys) ? RAGGED : 0);
      tiles.advance();
      step.flags |= tiles.more() ? 0 : whole ? CLOSES | WHOLE : CLOSES;

      const int head = team.head / HEAD_COPIES;
      load_step({KEY_OFFSETS ? 0 : sequence.index, sequence.first_key, head, keys.first, seen}, step);
      if (QUERY_STAGES == 1 && step.flags & OPENS) load_queries(step.task);
      step.flags = 0;
    } while (tiles.more());
  }

  // The block's first item is the one with its own number. It draws the others, each while it loads the one before.
  // Without a counter to draw from, they are dealt in turn.
  template <class Visit> __device__ void for_each_drawn(Visit visit) {
    const u32 count = p.work.is_chosen() ? p.work.teams * KEY_HEADS : 0;
    for (u32 index = blockIdx.x, round = 0; index < count; ++round) {
      const u32 next = gridDim.x + (p.taken && leads() ? atomicAdd(p.taken, 1) : index);
      visit(team_of(p, index));
      if (leads()) shared.drawn[round % 2] = next;
      meet_at(PRODUCERS_MEET, PRODUCER_THREADS);
      index = __shfl_sync(FULL_WARP, shared.drawn[round % 2], 0);
    }
  }

  __device__ __forceinline__ void run() {
    for_each_drawn([&](const Team& team) {
      p.work.for_each_piece(team.number, [&](const Item& item, u32 first, u32 end, bool whole) {
        produce(team, item, first, end, whole);
      });
    });
    finish_values(ValueFetch(p.keys, p.keys.values, p.value_map, previous));
    if (leads()) {
      Barrier& filled = shared.key_ring.wait_until_empty(steps);
      shared.step(steps).flags = FINISHED;
      filled.arrive(KeyFetch::ARRIVALS);
    }
  }
};
