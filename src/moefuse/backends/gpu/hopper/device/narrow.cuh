// The narrow kernel: one product for at most 8 tokens, where latency is most of the time.
//
// The tokens are the 8 columns of every tensor-core product, with zeros where a token does not
// visit the expert. Gate and up write `hidden` [visit, token, row], times the routing weight, so
// down is one long product over all visits and its sums are the layer's output. A layer is thus
// two launches with no sort, no combine and no counter.
//
// A *unit* is 16 rows at full depth. A block takes a run of units and deals their pieces evenly to
// its warps, each of which streams through a ring of its own.
#pragma once

#include "narrow_visits.cuh"
#include "product.cuh"
#include "warp_product.cuh"

constexpr int NARROW_WARPS = 16;

struct NarrowArguments {
  Choices choices;
  const uint8* input;
  void* output;
  Matrix matrix;
  int columns;  // of the input; a multiple of 8
  int pitch;    // of the output
  int stages;
};

// A warp's share of one piece in shared memory: codes, scales, zeros, and a row for each token.
template <class Format>
struct NarrowStage {
  static constexpr int SCALES = Format::CODE_BYTES / 4;
  static constexpr int ZEROS = SCALES + Format::SCALE_BYTES / 4;
  static constexpr int ROW_SCALES = ZEROS + Format::ZERO_BYTES / 4;
  static constexpr int INPUT = ceil_divide(ROW_SCALES + 64 * Format::HAS_ROW_SCALES, 128) * 128;
  static constexpr int SLABS = Format::DEPTH / 64;
};

// Walks over a warp's pieces, and starts their copies.
template <class Product, bool FOLLOWS>
class Feeder {
  using Format = typename Product::Format;
  using Stage = NarrowStage<Format>;
  static constexpr int SCALE_LANES = Format::SCALE_BYTES / 64, ZERO_LANES = Format::ZERO_BYTES / 64;

  const NarrowArguments& arguments_;
  const Visit* visits_;
  int inner_count_, outer_, inner_, piece_;  // (visit, quarter) for gate and up, else the reverse
  const uint8* codes_;
  int to_groups_;  // from this lane's codes to its part of the scales and zeros
  const uint8* input_;
  const float2* row_scales_;
  int columns_left_;
  uint32 visitors_;  // from this lane's token on

  void seek() {
    constexpr bool BY_VISIT = Product::ROLE != Role::down;
    const uint32 rank = BY_VISIT ? outer_ : inner_, quarter = BY_VISIT ? inner_ : outer_;
    const int lane = lane_index(), within = quarter % 4;
    const Visit visit = visits_[rank];
    const Matrix& matrix = arguments_.matrix;
    codes_ = matrix.data + visit.expert * matrix.expert_bytes +
             int64(quarter / 4 * matrix.pieces + piece_) * Format::PIECE_BYTES +
             (within * 512 + lane * 16);
    to_groups_ = Format::CODE_BYTES - within * 512 +
                 (lane < SCALE_LANES ? within * SCALE_LANES * 16
                                     : (3 * SCALE_LANES + within * ZERO_LANES) * 16);
    row_scales_ = Product::row_scales(matrix, visit.expert, quarter) + 2 * lane;
    const uint32 row = (FOLLOWS ? rank * arguments_.choices.tokens : 0) + lane / 8;
    const uint32 column = piece_ * Format::DEPTH + lane % 8 * 8;
    input_ = arguments_.input + 2 * (row * arguments_.columns + column);
    columns_left_ = arguments_.columns - column, visitors_ = visit.tokens >> lane / 8;
  }

 public:
  Feeder(const NarrowArguments& arguments, const Visit* visits, int inner_count, int first_piece)
      : arguments_(arguments), visits_(visits), inner_count_(inner_count) {
    const uint32 run = uint32(first_piece) / arguments.matrix.pieces;
    outer_ = run / inner_count, inner_ = run % inner_count;
    piece_ = first_piece - run * arguments.matrix.pieces;
    seek();
  }

  void copy_weights(Shared stage) const {
    stage += lane_index() * 16;
#pragma unroll
    for (int chunk = 0; chunk < Stage::SCALES / 512; ++chunk) {
      copy_vector(stage + chunk * 512, codes_ + chunk * 2048);
    }
    if (lane_index() < SCALE_LANES + ZERO_LANES) {
      copy_vector(stage + Stage::SCALES, codes_ + to_groups_);
    }
    if (Format::HAS_ROW_SCALES && lane_index() < 4)
      copy_vector(stage + Stage::ROW_SCALES, row_scales_);
  }

  // Eight lanes copy each token's rows.
  void copy_input(Shared stage) const {
    const int tokens = arguments_.choices.tokens;
#pragma unroll
    for (int first = 0; first < NARROW_TOKENS; first += 4) {
      if (first && first >= tokens) break;
      const int token = first + lane_index() / 8, left = visitors_ >> first & 1 ? columns_left_ : 0;
      const Shared to = stage + Stage::INPUT + swizzled(token, lane_index() % 8);
      const uint8* from = input_ + 2 * first * arguments_.columns;
#pragma unroll
      for (int slab = 0; slab < Stage::SLABS; ++slab) {
        if (token < tokens)
          copy_vector_or_zero(to + slab * tokens * 128, from + slab * 128, slab * 64 < left);
      }
    }
  }

  // Only while another piece follows.
  void advance() {
    codes_ += Format::PIECE_BYTES, input_ += 2 * Format::DEPTH, columns_left_ -= Format::DEPTH;
    if (++piece_ < arguments_.matrix.pieces) return;
    piece_ = 0;
    if (++inner_ == inner_count_) inner_ = 0, ++outer_;
    seek();
  }
};

template <class Product>
inline void multiply_stage(float (&sums)[4], Shared stage, int tokens) {
  using Format = typename Product::Format;
  using Stage = NarrowStage<Format>;
  const int lane = lane_index(), groups = lane / 4 * 2 * Format::GROUPS;
  const int token = min(lane % 8, tokens - 1);  // columns past the last token are never stored
  const Weights weights = {stage + lane * 16, stage + Stage::SCALES + groups * Format::SCALE_SIZE,
                           stage + Stage::ZEROS + groups};
  const auto load_input = [&](uint32(&right)[4], int step, int) {
    const Shared slab = stage + Stage::INPUT + step / 4 * tokens * 128;
    load_matrices(right, slab + swizzled(token, step % 4 * 2 + lane / 8));
  };
  if constexpr (Format::HAS_ROW_SCALES) {  // piece by piece, since down's sums span experts
    float own[4] = {};
    multiply_in_warp<Format, typename Product::Input, 512>(own, weights, load_input);
    const float2 scales = load_scales<float>({.scales = stage + Stage::ROW_SCALES}, lane / 4, 1);
#pragma unroll
    for (int each = 0; each < 4; ++each) sums[each] += own[each] * (each < 2 ? scales.x : scales.y);
  } else {
    multiply_in_warp<Format, typename Product::Input, 512>(sums, weights, load_input);
  }
}

template <class Product, class Source>
inline void store_unit(float (&sums)[4], int unit, int quarters, const Visits<Source>& visits,
                       const NarrowArguments& arguments) {
  const int tokens = arguments.choices.tokens;
  const int rank = Product::ROLE == Role::gate_up ? uint32(unit) / quarters : 0;
  const int quarter = unit - rank * quarters;
  const Visit visit = visits.list[rank];
#pragma unroll
  for (float& sum : sums) sum *= Product::RESULT_UNIT;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int token = lane_index() % 4 * 2 + side;
    if (Product::ROLE == Role::gate_up ? !(visit.tokens >> token & 1) : token >= tokens) continue;
#pragma unroll
    for (int half = 0; half < 2 * Product::HAS_BIAS; ++half) {
      if constexpr (Product::ROLE == Role::down) {
        for (int slot = token * Source::TOP_K; slot < (token + 1) * Source::TOP_K; ++slot) {
          const int expert = visits.slot_experts[slot];
          if (expert < 0) continue;
          sums[2 * half + side] +=
              visits.slot_weights[slot] * Product::bias(arguments.matrix, expert, quarter, half);
        }
      } else {
        sums[2 * half + side] += Product::bias(arguments.matrix, visit.expert, quarter, half);
      }
    }
    float weight = 1;
    if constexpr (Product::ROLE == Role::gate_up) weight = visits.weight(token, visit.expert);
#pragma unroll
    for (int half = 0; half < 2 / Product::PARTS; ++half) {
      const int row = Product::output_row(quarter, half);
      if (row >= arguments.pitch) continue;
      store_float<typename Product::Output>(arguments.output,
                                            (rank * tokens + token) * arguments.pitch + row,
                                            weight * Product::output(sums, half, side));
    }
  }
}

inline void wait_for_oldest_stage(int stages) {
  if (stages == 2) {
    wait_for_copies<1>();
  } else if (stages == 3) {
    wait_for_copies<2>();
  } else {
    wait_for_copies<3>();
  }
  __syncwarp();
}

// A kernel that FOLLOWS reads [visit, token] rows from the one before it, which has already waited
// for all else. So it can route and load weights while that one runs.
template <class Product, class Source, bool FOLLOWS>
inline void narrow_product(const NarrowArguments& arguments) {
  using Stage = NarrowStage<typename Product::Format>;
  constexpr bool DOWN = Product::ROLE == Role::down;
  extern __shared__ __align__(128) uint4 rings[];
  __shared__ Visits<Source> visits;
  __shared__ float4 leftovers[NARROW_WARPS][32];  // of a unit that an earlier warp began
  const int warp = warp_index(), tokens = arguments.choices.tokens, stages = arguments.stages;

  if constexpr (!FOLLOWS) wait_for_earlier_kernels();
  if constexpr (!DOWN) let_next_kernel_start();
  visits.find(arguments.choices);

  const int quarters = ceil_divide(arguments.matrix.rows, 16 / Product::PARTS);
  const uint32 units = DOWN ? quarters : quarters * visits.count;
  const int depth = arguments.matrix.pieces * (DOWN ? visits.count : 1);
  const int first_unit = units * blockIdx.x / gridDim.x;
  const int pieces = (units * (blockIdx.x + 1) / gridDim.x - first_unit) * depth;
  const int share = ceil_divide(pieces, NARROW_WARPS), begin = warp * share;
  int unread = max(0, min(share, pieces - begin)), uncopied = unread;

  const int stage_bytes = Stage::INPUT + tokens * Stage::SLABS * 128;
  const Shared ring = shared_address(rings) + warp * stages * stage_bytes;
  Feeder<Product, FOLLOWS> feeder(arguments, visits.list, DOWN ? visits.count : quarters,
                                  unread ? first_unit * depth + begin : 0);
  if constexpr (FOLLOWS) {
    auto ahead = feeder;
    for (int stage = 0; stage < min(stages, unread); ++stage) {
      if (stage) ahead.advance();
      ahead.copy_weights(ring + stage * stage_bytes);
    }
    wait_for_earlier_kernels();
    if constexpr (DOWN) let_next_kernel_start();
  }
  const auto refill = [&](Shared stage, bool with_weights) {
    if (uncopied) {
      if (with_weights) feeder.copy_weights(stage);
      feeder.copy_input(stage);
      if (--uncopied) feeder.advance();
    }
    commit_copies();
  };
  for (int stage = 0; stage < stages; ++stage) refill(ring + stage * stage_bytes, !FOLLOWS);

  int unit = uint32(begin) / depth, done = begin - unit * depth;
  bool began_here = done == 0;
  float sums[4] = {};
  for (Shared stage = ring; unread;) {
    const int run = min(unread, depth - done);
    for (int piece = 0; piece < run; ++piece) {
      wait_for_oldest_stage(stages);
      multiply_stage<Product>(sums, stage, tokens);
      __syncwarp();
      refill(stage, true);
      stage += stage_bytes;
      if (stage == ring + stages * stage_bytes) stage = ring;
    }
    unread -= run, done += run;
    if (!began_here) {
      leftovers[warp][lane_index()] = {sums[0], sums[1], sums[2], sums[3]};
    } else if (done == depth) {
      store_unit<Product>(sums, first_unit + unit, quarters, visits, arguments);
    }
    if (done < depth) break;
    ++unit, done = 0, began_here = true;
    sums[0] = sums[1] = sums[2] = sums[3] = 0;
  }
  __syncthreads();
  if (!began_here || done == 0) return;
  const int end = (unit + 1) * depth;
  for (int first = warp + 1; first * share < end; first += 5) {
#pragma unroll
    for (int later = first; later < first + 5; ++later) {  // several loads in flight
      const float4 more = later * share < end ? leftovers[later][lane_index()] : float4{};
      sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
    }
  }
  store_unit<Product>(sums, first_unit + unit, quarters, visits, arguments);
}
