// Act-order: each expert reads its input's columns in an order of its own, so each slot gets a
// reordered copy of its token. The next kernel routes and loads weights meanwhile.
#pragma once

#include "active_experts.cuh"

struct ReorderArguments {
  Choices choices;
  const int* orders;  // [experts, columns]
  const uint4* x;
  uint4* rows;
  int columns;
  int places;  // of a token, for each CTA: one, or all
};

inline void load_token(uint4* token, const ReorderArguments& arguments, int index) {
  const int vectors = ceil_divide(arguments.columns, 8);
  for (int vector = threadIdx.x; vector < vectors; vector += blockDim.x) {
    cp_async(shared_address(token + vector), arguments.x + (index * vectors + vector));
  }
  cp_async_commit();
}

inline void write_row(const uint4* token, const ReorderArguments& arguments, int expert, int row) {
  const int columns = arguments.columns, vectors = ceil_divide(columns, 8);
  const uint16* values = reinterpret_cast<const uint16*>(token);
  const int* order = arguments.orders + int64(expert) * columns;
  for (int vector = threadIdx.x; vector < vectors; vector += blockDim.x) {
    int from[8];
    if (columns % 8 == 0) {
      const int4* pair = reinterpret_cast<const int4*>(order) + 2 * vector;
      const int4 low = pair[0], high = pair[1];
      from[0] = low.x, from[1] = low.y, from[2] = low.z, from[3] = low.w;
      from[4] = high.x, from[5] = high.y, from[6] = high.z, from[7] = high.w;
    } else {  // the token's padding is zero, and stays where it is
#pragma unroll
      for (int each = 0, column = 8 * vector; each < 8; ++each, ++column) {
        from[each] = column < columns ? order[column] : column;
      }
    }
    const auto word = [&](int at) {
      return __byte_perm(values[from[at]], values[from[at + 1]], 0x5410);
    };
    arguments.rows[row * vectors + vector] = {word(0), word(2), word(4), word(6)};
  }
}

// For the grouped GEMM: a row for each slot.
template <class Source>
inline void reorder_slots(const ReorderArguments& arguments) {
  extern __shared__ uint4 token[];
  __shared__ int experts[Source::TOP_K];
  const int first = blockIdx.x * arguments.places, index = first / Source::TOP_K;
  pdl_wait();
  pdl_launch_dependents();
  load_token(token, arguments, index);
  if (warp_index() == 0) {
    Source::choose(arguments.choices, index,
                   [&](int place, int expert, float) { experts[place] = expert; });
  }
  cp_async_wait<0>();
  __syncthreads();
  for (int slot = first; slot < first + arguments.places; ++slot) {
    const int expert = experts[slot - index * Source::TOP_K];
    if (expert >= 0) write_row(token, arguments, expert, slot);
  }
}

// For the small-batch GEMM: [active expert, token] rows, a CTA for each slot.
template <class Source>
inline void reorder_active(const ReorderArguments& arguments) {
  extern __shared__ uint4 token[];
  __shared__ ActiveExperts<Source> active;
  const int index = blockIdx.x / Source::TOP_K;
  pdl_wait();
  pdl_launch_dependents();
  load_token(token, arguments, index);
  active.find(arguments.choices);
  cp_async_wait<0>();
  __syncthreads();
  const int expert = active.slot_experts[blockIdx.x];
  if (expert < 0) return;
  int rank = 0;
  while (active.list[rank].expert != expert) ++rank;
  write_row(token, arguments, expert, rank * arguments.choices.tokens + index);
}
