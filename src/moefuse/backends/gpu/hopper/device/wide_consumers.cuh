// The wide kernel's multiplying warpgroups. Each decodes a strip into registers and multiplies it
// by the tile in shared memory; while one decodes, the others keep the tensor cores busy.
#pragma once

#include "warp_product.cuh"
#include "wgmma.cuh"
#include "wide_pipeline.cuh"

// Consumers are the block's first warpgroups.
inline int consumer_index() { return warp_index() / 4; }
inline void synchronize_consumer(int consumer) { synchronize(1 + consumer, 128); }

// wgmma's description of an operand: 8-by-8 matrices, so many bytes apart in depth and across it.
inline uint64 describe(Shared base, int offset, int depth_stride, int cross_stride) {
  base %= 1 << 18;  // the higher bits name a block of the cluster
  return uint64(cross_stride / 16) << 32 | ((depth_stride / 16 << 16 | base / 16) + offset / 16);
}

template <Role ROLE, int WIDTH>
inline uint64 describe_input(Shared piece, int step) {
  constexpr uint64 SWIZZLED = 1ull << 62;
  if constexpr (ROLE == Role::down) return describe(piece, step * 32 * WIDTH, 16 * WIDTH, 128);
  return SWIZZLED | describe(piece, step / 4 * WIDTH * 128 + step % 4 * 32, 16, 1024);
}

inline void start_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int COUNT>
inline void finish_products(float (&sums)[COUNT]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum));  // they are valid only from here
}

// Weights of the input's type never pass through registers, which saves 11% of the cycles.
template <class Product, int WIDTH>
inline void multiply_in_place(float (&sums)[WIDTH / 2], Shared piece, Shared input) {
  start_products();
#pragma unroll
  for (int step = 0; step < Product::Format::STEPS; ++step) {
    wgmma<Product::ROLE == Role::down>(typename Product::Input{}, sums,
                                       describe(piece, step * 2048, 128, 256),
                                       describe_input<Product::ROLE, WIDTH>(input, step));
  }
  finish_products(sums);
}

template <class Product, int WIDTH>
inline void multiply_in_warpgroup(float (&sums)[WIDTH / 2], const Weights& weights, Shared input) {
  using Format = typename Product::Format;
  using Type = typename Product::Input;
  // As many steps at a time as the registers allow.
  constexpr int BATCH = WIDTH <= 64 ? Format::STEPS : WIDTH < DECODED_WIDTH ? 4 : 2;
  Decoder<Format, Type> decoder;
#pragma unroll
  for (int first = 0; first < Format::STEPS; first += BATCH) {
    uint32 operands[BATCH][4];
#pragma unroll
    for (int each = 0; each < BATCH; ++each) {
      decoder.read(operands[each], weights, 2048, first + each);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        uint32& operand = operands[each][index];
        if constexpr (decltype(decoder)::LEAVES_SCALES) {
          const float scale = index % 2 ? decoder.scales.y : decoder.scales.x;
          operand = Type::multiply(operand, Type::pair(scale, scale));
        }
        asm volatile("" : "+r"(operand));  // or it would sink below the fence
      }
    }
    start_products();
#pragma unroll
    for (int each = 0; each < BATCH; ++each) {
      wgmma<Product::ROLE == Role::down>(Type{}, sums, operands[each],
                                         describe_input<Product::ROLE, WIDTH>(input, first + each));
    }
    finish_products(sums);
  }
}

template <class Product, int WIDTH>
inline void multiply_piece(float (&sums)[WIDTH / 2], Shared piece, Shared input) {
  using Format = typename Product::Format;
  const int thread = threadIdx.x % 128, lane = lane_index(),
            groups = thread / 4 * 2 * Format::GROUPS;
  const Weights weights = {piece + thread * 16,
                           piece + Format::CODE_BYTES + groups * Format::SCALE_SIZE,
                           piece + Format::CODE_BYTES + Format::SCALE_BYTES + groups};
  // A warp scales each group's sum and a warpgroup each weight, which rounds differently.
  if constexpr (Format::GROUPS && WIDTH <= 16 && !Product::BATCH_INVARIANT) {
    const auto load_input = [&](uint32(&right)[4], int step, int tile) {
      if constexpr (Product::ROLE == Role::down) {
        load_transposed(right,
                        input + (2 * step + lane / 8) * 16 * WIDTH + tile * 128 + lane % 8 * 16);
      } else {
        load_matrices(right, input + (step / 4 * WIDTH + tile * 8) * 128 +
                                 swizzled(lane % 8, step % 4 * 2 + lane / 8));
      }
    };
    multiply_in_warp<Format, typename Product::Input, 2048>(sums, weights, load_input);
  } else if constexpr (Product::IN_PLACE) {
    multiply_in_place<Product, WIDTH>(sums, piece, input);
  } else {
    multiply_in_warpgroup<Product, WIDTH>(sums, weights, input);
  }
}

// Adds up the sums of warpgroups that shared a strip, in the first of them.
template <int WIDTH>
inline void join_split(float (&sums)[WIDTH / 2], Pipeline& pipeline, int consumer, int split) {
  constexpr int VECTORS = WIDTH % 16 ? 1 : 2;
  Barrier& barrier = split == CONSUMERS ? pipeline.all_join : pipeline.pair_joins[consumer / 2];
  const int thread = threadIdx.x % 128;
  const bool leads = (consumer & (split - 1)) == 0;
  const auto staged = [&](int owner, int vector) -> float4& {
    return reinterpret_cast<float4&>(pipeline.staging[owner][128 * vector + thread]);
  };
#pragma unroll
  for (int first = 0; first < WIDTH / 2; first += 4 * VECTORS) {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) {
      const float* own = sums + first + 4 * vector;
      if (!leads) staged(consumer, vector) = {own[0], own[1], own[2], own[3]};
    }
    barrier.arrive(), barrier.wait(0);
#pragma unroll 1
    for (int other = 1; leads && other < split; ++other) {
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        const float4 more = staged(consumer + other, vector);
        float* own = sums + first + 4 * vector;
        own[0] += more.x, own[1] += more.y, own[2] += more.z, own[3] += more.w;
      }
    }
    barrier.arrive(), barrier.wait(1);
  }
}

template <class Product>
inline uint32 output_pair(const float* tile, int half) {
  return Product::Output::pair(Product::output(tile, half, 0), Product::output(tile, half, 1));
}

// A warp's 8 rows by 8 tokens are already one of the blocks that down's wgmma reads.
template <class Product, int WIDTH>
inline void store_hidden(const float (&sums)[WIDTH / 2], const WideArguments& arguments,
                         const Item& item, int quarter) {
  constexpr int HALVES = 2 / Product::PARTS;
  uint8* tile = arguments.hidden + 2 * int64(item.start) * arguments.hidden_rows;
  uint32* to = reinterpret_cast<uint32*>(tile) + (quarter * HALVES * 4 * WIDTH + lane_index());
#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
#pragma unroll
    for (int block = 0; block < WIDTH / 8; ++block) {
      to[half * 4 * WIDTH + block * 32] = output_pair<Product>(sums + 4 * block, half);
    }
  }
}

// Transposes through shared memory, 32 tokens at a time, so that each token gets a whole line.
template <class Product, int WIDTH>
inline void store_rows(const float (&sums)[WIDTH / 2], Pipeline& pipeline,
                       const WideArguments& arguments, const Item& item, int strip) {
  const int consumer = consumer_index(), thread = threadIdx.x % 128, lane = lane_index();
  const int row = thread / 8, column = strip * 64 + thread % 8 * 8;
  const Shared staging = shared_address(pipeline.staging[consumer]);
  const Shared write_at =
      staging + lane % 8 * 128 + ((thread / 32 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
  const Shared read_at = staging + row * 128 + (thread % 8 ^ row % 8) * 16;
  const int tokens = column < arguments.pitch ? item.tokens - row : 0;
  uint8* to = arguments.y + 2 * (int64(item.start + row) * arguments.pitch + column);
#pragma unroll
  for (int first = 0; first < WIDTH; first += 32) {
#pragma unroll
    for (int token = first; token < min(first + 32, WIDTH); token += 8) {
      store_transposed(write_at + token % 32 * 128, output_pair<Product>(sums + token / 2, 0),
                       output_pair<Product>(sums + token / 2, 1));
    }
    synchronize_consumer(consumer);
#pragma unroll
    for (int token = first; token < min(first + 32, WIDTH); token += 16) {
      if (token >= tokens) continue;
      *reinterpret_cast<uint4*>(to + 2 * token * arguments.pitch) =
          load_vector(read_at + token % 32 * 128);
    }
    synchronize_consumer(consumer);
  }
}

template <class Product, int SLOT_BYTES, int WIDTH>
inline void multiply_item(Pipeline& pipeline, const WideArguments& arguments, const Item& item,
                          Place& place) {
  const Phase& phase = Product::ROLE == Role::down ? arguments.second : arguments.first;
  const int consumer = consumer_index(), split = 2 * WIDTH > DECODED_WIDTH ? 1 : phase.split;
  const int own_strip = consumer >> (split >> 1), own_piece = consumer & (split - 1);
  for (int first = item.first_strip; first < item.end_strip; first += phase.side_by_side()) {
    const int strip = first + own_strip;
    const int own_end = strip < item.end_strip ? phase.matrix.pieces - own_piece : 0;
    const int quarter = 4 * strip + threadIdx.x % 128 / 32;
    float2 row_scales = {1, 1};
    if (Product::Format::HAS_ROW_SCALES && strip < item.end_strip) {
      row_scales = Product::row_scales(phase.matrix, item.expert, quarter)[lane_index() / 4];
    }
    float sums[WIDTH / 2] = {};
    for (int piece = 0; piece < phase.matrix.pieces;
         piece += split, place.advance(arguments.stages)) {
      pipeline.filled[place.index].wait(place.parity);
      if (piece < own_end) {
        multiply_piece<Product, WIDTH>(
            sums, pipeline.weights<SLOT_BYTES>(arguments, place.index, consumer),
            pipeline.input(arguments, place.index) +
                own_piece * 2 * Product::Format::DEPTH * WIDTH);
      }
      pipeline.release(place.index, arguments.schedule.team);
    }
    if (strip >= item.end_strip) continue;
    if (split > 1) join_split<WIDTH>(sums, pipeline, consumer, split);
    if (own_piece) continue;

    row_scales = {row_scales.x * Product::RESULT_UNIT, row_scales.y * Product::RESULT_UNIT};
#pragma unroll
    for (int index = 0; index < WIDTH / 2; ++index)
      sums[index] *= index % 4 < 2 ? row_scales.x : row_scales.y;
    if constexpr (Product::HAS_BIAS) {
      const float biases[2] = {Product::bias(phase.matrix, item.expert, quarter, 0),
                               Product::bias(phase.matrix, item.expert, quarter, 1)};
#pragma unroll
      for (int index = 0; index < WIDTH / 2; ++index) sums[index] += biases[index / 2 % 2];
    }
    if constexpr (same_type<typename Product::Output, StretchedFloat16>) {
      StretchedFloat16::squeeze(sums);
    }
    if constexpr (Product::ROLE == Role::gate_up) {
      store_hidden<Product, WIDTH>(sums, arguments, item, quarter);
    } else {
      store_rows<Product, WIDTH>(sums, pipeline, arguments, item, strip);
    }
  }
}

// A product's width is part of its instruction, so each width has its own copy of the loop.
template <class Product, int SLOT_BYTES, int WIDEST, int WIDTH = 8>
inline void multiply_any_item(Pipeline& pipeline, const WideArguments& arguments, const Item& item,
                              int width, Place& place) {
  if (WIDTH == WIDEST || width == WIDTH) {
    multiply_item<Product, SLOT_BYTES, WIDTH>(pipeline, arguments, item, place);
  } else if constexpr (WIDTH < WIDEST) {
    multiply_any_item<Product, SLOT_BYTES, WIDEST, width_for(WIDTH + 1)>(pipeline, arguments, item,
                                                                         width, place);
  }
}
