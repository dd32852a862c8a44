// The small-batch GEMM: for at most 8 tokens, where latency is most of the time.
//
// The tokens are the 8 columns of every MMA, with zeros where a token is not routed to the expert.
// Gate and up write `hidden` [active expert, token, row], times the routing weight, so down is one
// GEMM whose K spans all active experts, and its sums are the layer's output. A layer is thus two
// launches with no sort, no combine and no counter.
//
// A *unit* is one warp tile, 16 rows, over all of K. A CTA takes a run of units and deals their K
// tiles evenly to its warps (stream-K), each of which has a cp.async pipeline of its own.
#pragma once

#include "active_experts.cuh"
#include "gemm.cuh"
#include "quantized_warp_mma.cuh"
#include "warp_mma.cuh"

constexpr int SMALL_BATCH_WARPS = 16;

struct SmallBatchArguments {
  Choices choices;
  const uint8* input;
  void* output;
  Matrix matrix;
  int columns;  // of the input; a multiple of 8
  int pitch;    // of the output
  int stages;
};

// A warp's share of one K tile in shared memory: codes, scales, zeros, and a row for each token.
template <class Gemm, class Format = typename Gemm::Format>
struct SmallBatchStage {
  static constexpr int SCALES = Format::CODE_BYTES / 4;
  static constexpr int ZEROS = SCALES + Format::SCALE_BYTES / 4;
  static constexpr int ROW_SCALES = ZEROS + Format::ZERO_BYTES / 4;
  static constexpr int INPUT = ceil_divide(ROW_SCALES + 64 * Format::HAS_ROW_SCALES, 128) * 128;
  static constexpr int VALUE_BYTES = sizeof(typename Gemm::Input), SLAB_COLUMNS = 128 / VALUE_BYTES;
  static constexpr int SLABS = Format::TILE_K / SLAB_COLUMNS;
};

// Walks over a warp's K tiles, and starts their copies.
template <class Gemm, bool FOLLOWS>
class Loader {
  using Format = typename Gemm::Format;
  using Stage = SmallBatchStage<Gemm>;
  static constexpr int SCALE_LANES = Format::SCALE_BYTES / 64, ZERO_LANES = Format::ZERO_BYTES / 64;

  const SmallBatchArguments& arguments_;
  const ActiveExpert* active_;
  int inner_count_, outer_, inner_, k_tile_;  // (expert, warp tile); for down, the reverse
  const uint8* codes_;
  int to_groups_;  // from this lane's codes to its part of the scales and zeros
  const uint8* input_;
  const float2* row_scales_;
  int columns_left_;
  uint32 token_mask_;  // from this lane's token on

  void seek() {
    constexpr bool BY_EXPERT = Gemm::ROLE != Role::down;
    const uint32 rank = BY_EXPERT ? outer_ : inner_, warp_tile = BY_EXPERT ? inner_ : outer_;
    const int lane = lane_index(), within = warp_tile % 4;
    const ActiveExpert entry = active_[rank];
    const Matrix& matrix = arguments_.matrix;
    codes_ = matrix.of(entry.expert) +
             int64(warp_tile / 4 * matrix.k_tiles + k_tile_) * Format::K_TILE_BYTES +
             (within * 512 + lane * 16);
    to_groups_ = Format::CODE_BYTES - within * 512 +
                 (lane < SCALE_LANES ? within * SCALE_LANES * 16
                                     : (3 * SCALE_LANES + within * ZERO_LANES) * 16);
    row_scales_ = Gemm::row_scales(matrix, entry.expert, warp_tile) + 2 * lane;
    const uint32 row = (FOLLOWS ? rank * arguments_.choices.tokens : 0) + lane / 8;
    const uint32 column = k_tile_ * Format::TILE_K + lane % 8 * Stage::SLAB_COLUMNS / 8;
    input_ = arguments_.input + Stage::VALUE_BYTES * (row * arguments_.columns + column);
    columns_left_ = arguments_.columns - column, token_mask_ = entry.tokens >> lane / 8;
  }

 public:
  Loader(const SmallBatchArguments& arguments, const ActiveExpert* active, int inner_count,
         int first_k_tile)
      : arguments_(arguments), active_(active), inner_count_(inner_count) {
    const uint32 run = uint32(first_k_tile) / arguments.matrix.k_tiles;
    outer_ = run / inner_count, inner_ = run % inner_count;
    k_tile_ = first_k_tile - run * arguments.matrix.k_tiles;
    seek();
  }

  void load_weights(Shared stage) const {
    stage += lane_index() * 16;
#pragma unroll
    for (int chunk = 0; chunk < Stage::SCALES / 512; ++chunk) {
      cp_async(stage + chunk * 512, codes_ + chunk * 2048);
    }
    if (lane_index() < SCALE_LANES + ZERO_LANES) {
      cp_async(stage + Stage::SCALES, codes_ + to_groups_);
    }
    if (Format::HAS_ROW_SCALES && lane_index() < 4)
      cp_async(stage + Stage::ROW_SCALES, row_scales_);
  }

  // Eight lanes copy each token's rows.
  void load_input(Shared stage) const {
    const int tokens = arguments_.choices.tokens;
#pragma unroll
    for (int first = 0; first < SMALL_BATCH_TOKENS; first += 4) {
      if (first && first >= tokens) break;
      const int token = first + lane_index() / 8,
                left = token_mask_ >> first & 1 ? columns_left_ : 0;
      const Shared to = stage + Stage::INPUT + swizzled(token, lane_index() % 8);
      const uint8* from = input_ + Stage::VALUE_BYTES * first * arguments_.columns;
#pragma unroll
      for (int slab = 0; slab < Stage::SLABS; ++slab) {
        if (token < tokens)
          cp_async_or_zero(to + slab * tokens * 128, from + slab * 128,
                           slab * Stage::SLAB_COLUMNS < left);
      }
    }
  }

  uint32 routed_tokens() const { return __shfl_sync(ALL_LANES, token_mask_, 0); }

  // Only while another K tile follows.
  void advance() {
    codes_ += Format::K_TILE_BYTES, input_ += 128 * Stage::SLABS, columns_left_ -= Format::TILE_K;
    if (++k_tile_ < arguments_.matrix.k_tiles) return;
    k_tile_ = 0;
    if (++inner_ == inner_count_) inner_ = 0, ++outer_;
    seek();
  }
};

template <class Gemm>
inline void multiply_stage(float (&sums)[4], Shared stage, int tokens, uint32 routed) {
  using Format = typename Gemm::Format;
  using Stage = SmallBatchStage<Gemm>;
  const int lane = lane_index(), groups = lane / 4 * 2 * Format::GROUPS;
  const int token = min(lane % 8, tokens - 1);  // columns past the last token are never stored
  const Weights weights = {stage + lane * 16, stage + Stage::SCALES + groups * Format::SCALE_SIZE,
                           stage + Stage::ZEROS + groups};
  const auto load_input = [&](uint32(&right)[4], int step, int) {
    const Shared slab = stage + Stage::INPUT + step / 4 * tokens * 128;
    ldmatrix(right, slab + swizzled(token, step % 4 * 2 + lane / 8));
  };
  if constexpr (Gemm::QUANTIZED) {
    quantized_warp_mma<Gemm>(sums, weights, stage + Stage::INPUT, tokens, routed);
  } else if constexpr (Format::HAS_ROW_SCALES) {  // for each K tile, since down's sums span experts
    float own[4] = {};
    warp_mma<Format, typename Gemm::Input, 512>(own, weights, load_input);
    const float2 scales = load_scales<float>({.scales = stage + Stage::ROW_SCALES}, lane / 4, 1);
#pragma unroll
    for (int each = 0; each < 4; ++each) sums[each] += own[each] * (each < 2 ? scales.x : scales.y);
  } else {
    warp_mma<Format, typename Gemm::Input, 512>(sums, weights, load_input);
  }
}

template <class Gemm, class Source>
inline void store_unit(float (&sums)[4], int unit, int warp_tiles,
                       const ActiveExperts<Source>& active, const SmallBatchArguments& arguments) {
  const int tokens = arguments.choices.tokens;
  const int rank = Gemm::ROLE == Role::gate_up ? uint32(unit) / warp_tiles : 0;
  const int warp_tile = unit - rank * warp_tiles;
  const ActiveExpert entry = active.list[rank];
#pragma unroll
  for (float& sum : sums) sum *= Gemm::RESULT_UNIT;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int token = lane_index() % 4 * 2 + side;
    if (Gemm::ROLE == Role::gate_up ? !(entry.tokens >> token & 1) : token >= tokens) continue;
#pragma unroll
    for (int half = 0; half < 2 * Gemm::HAS_BIAS; ++half) {
      if constexpr (Gemm::ROLE == Role::down) {
        for (int slot = token * Source::TOP_K; slot < (token + 1) * Source::TOP_K; ++slot) {
          const int expert = active.slot_experts[slot];
          if (expert < 0) continue;
          sums[2 * half + side] +=
              active.slot_weights[slot] * Gemm::bias(arguments.matrix, expert, warp_tile, half);
        }
      } else {
        sums[2 * half + side] += Gemm::bias(arguments.matrix, entry.expert, warp_tile, half);
      }
    }
    float weight = 1;
    if constexpr (Gemm::ROLE == Role::gate_up) weight = active.weight(token, entry.expert);
#pragma unroll
    for (int half = 0; half < 2 / Gemm::PARTS; ++half) {
      const int row = Gemm::output_row(warp_tile, half);
      if (row >= arguments.pitch) continue;
      store_float<typename Gemm::Output>(arguments.output,
                                         (rank * tokens + token) * arguments.pitch + row,
                                         weight * Gemm::output(sums, half, side));
    }
  }
}

inline void wait_for_oldest_stage(int stages) {
  if (stages == 2) {
    cp_async_wait<1>();
  } else if (stages == 3) {
    cp_async_wait<2>();
  } else {
    cp_async_wait<3>();
  }
  __syncwarp();
}

// A kernel that FOLLOWS reads [active expert, token] rows from the one before it, which has already
// waited for all else. So under PDL it can route and load weights while that one runs, as can a
// dense one, which has nothing to route.
template <class Gemm, class Source, bool FOLLOWS>
inline void small_batch_gemm(const SmallBatchArguments& arguments) {
  using Stage = SmallBatchStage<Gemm>;
  constexpr bool DOWN = Gemm::ROLE == Role::down, DENSE = Gemm::ROLE == Role::dense;
  constexpr bool LOADS_EARLY = FOLLOWS || DENSE;
  extern __shared__ __align__(128) uint4 rings[];
  __shared__ ActiveExperts<Source> active;
  __shared__ float4 leftovers[SMALL_BATCH_WARPS][32];  // of a unit that an earlier warp began
  const int warp = warp_index(), tokens = arguments.choices.tokens, stages = arguments.stages;

  if constexpr (!LOADS_EARLY) pdl_wait();
  if constexpr (!DOWN && !DENSE) pdl_launch_dependents();
  active.find(arguments.choices);

  const int warp_tiles = ceil_divide(arguments.matrix.rows, 16 / Gemm::PARTS);
  const uint32 units = DOWN ? warp_tiles : warp_tiles * active.count;
  const int unit_k_tiles = arguments.matrix.k_tiles * (DOWN ? active.count : 1);
  const int first_unit = units * blockIdx.x / gridDim.x;
  const int k_tiles = (units * (blockIdx.x + 1) / gridDim.x - first_unit) * unit_k_tiles;
  const int share = ceil_divide(k_tiles, SMALL_BATCH_WARPS), begin = warp * share;
  int unread = max(0, min(share, k_tiles - begin)), uncopied = unread;

  const int stage_bytes = Stage::INPUT + tokens * Stage::SLABS * 128;
  const Shared ring = shared_address(rings) + warp * stages * stage_bytes;
  Loader<Gemm, FOLLOWS> loader(arguments, active.list, DOWN ? active.count : warp_tiles,
                               unread ? first_unit * unit_k_tiles + begin : 0);
  if constexpr (LOADS_EARLY) {
    auto ahead = loader;
    for (int stage = 0; stage < min(stages, unread); ++stage) {
      if (stage) ahead.advance();
      ahead.load_weights(ring + stage * stage_bytes);
    }
    pdl_wait();
    if constexpr (DOWN || DENSE) pdl_launch_dependents();
  }
  uint32 routed = 0;  // a byte of tokens for each stage, from the oldest on
  const auto refill = [&](Shared stage, bool with_weights) {
    routed >>= 8;
    if (uncopied) {
      if constexpr (Gemm::QUANTIZED) routed |= loader.routed_tokens() << 8 * (stages - 1);
      if (with_weights) loader.load_weights(stage);
      loader.load_input(stage);
      if (--uncopied) loader.advance();
    }
    cp_async_commit();
  };
  for (int stage = 0; stage < stages; ++stage) refill(ring + stage * stage_bytes, !LOADS_EARLY);

  int unit = uint32(begin) / unit_k_tiles, done = begin - unit * unit_k_tiles;
  bool began_here = done == 0;
  float sums[4] = {};
  for (Shared stage = ring; unread;) {
    const int run = min(unread, unit_k_tiles - done);
    for (int k_tile = 0; k_tile < run; ++k_tile) {
      wait_for_oldest_stage(stages);
      multiply_stage<Gemm>(sums, stage, tokens, routed & 255);
      __syncwarp();
      refill(stage, true);
      stage += stage_bytes;
      if (stage == ring + stages * stage_bytes) stage = ring;
    }
    unread -= run, done += run;
    if (!began_here) {
      leftovers[warp][lane_index()] = {sums[0], sums[1], sums[2], sums[3]};
    } else if (done == unit_k_tiles) {
      store_unit<Gemm>(sums, first_unit + unit, warp_tiles, active, arguments);
    }
    if (done < unit_k_tiles) break;
    ++unit, done = 0, began_here = true;
    sums[0] = sums[1] = sums[2] = sums[3] = 0;
  }
  __syncthreads();
  if (!began_here || done == 0) return;
  const int end = (unit + 1) * unit_k_tiles;
  for (int first = warp + 1; first * share < end; first += 5) {
#pragma unroll
    for (int later = first; later < first + 5; ++later) {  // several loads in flight
      const float4 more = later * share < end ? leftovers[later][lane_index()] : float4{};
      sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
    }
  }
  store_unit<Gemm>(sums, first_unit + unit, warp_tiles, active, arguments);
}
