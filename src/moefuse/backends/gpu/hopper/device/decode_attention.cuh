// One split of a single token's attention; attention/decoding.py has the scheme.
//
// The cache is the tensor cores' A operand, and the query heads that share it are their N. A CTA
// walks back from its newest token in blocks, through a cp.async pipeline that fills while the
// projection still runs. The new token is simply the first row of the first split.
#pragma once

#include "head_tensor.cuh"
#include "head_transform.cuh"
#include "routing.cuh"

constexpr int ATTENTION_WARPS = 8;
constexpr float LOG2_E = 1.44269504f;

struct AttentionArguments {
  const int* positions;
  const int* firsts;
  const int* pages;
  uint8* cached_keys;
  uint8* cached_values;
  HeadTensor queries;
  HeadTensor keys;
  HeadTensor values;
  HeadTensor gates;
  const float2* angles;
  const void* query_gain;
  const void* key_gain;
  const void* value_gain;
  const void* sinks;
  float* partials;
  float* masses;
  void* out;
  int capacity;
  int window;
  int splits;
  float scale;
  float epsilon;
};

template <class Kind>
struct Shares {
  int seen, each;  // the tokens in sight, and those of every split but the last busy one

  Shares(const AttentionArguments& arguments, int position)
      : seen(min(position + 1, arguments.window)),
        each(ceil_divide(seen, arguments.splits * Kind::BLOCK) * Kind::BLOCK) {}
};

// Rows are an odd number of vectors long, so that `ldmatrix` meets no bank twice.
template <class Kind>
struct AttentionStorage {
  static constexpr int KEY_VECTORS = Kind::WIDTH / 8, VALUE_VECTORS = Kind::VALUE_WIDTH / 8;
  static constexpr int QUERY_VECTORS = KEY_VECTORS + Kind::IS_LATENT * VALUE_VECTORS;
  static constexpr int N_TILES = ceil_divide(Kind::MEMBERS, 8);
  static constexpr int SPLIT_K = ATTENTION_WARPS * 16 / Kind::BLOCK;  // of the scores
  using Stage = uint4[Kind::BLOCK][KEY_VECTORS + VALUE_VECTORS + 1];  // a key, then its value

  Stage stages[Kind::STAGES];
  uint4 queries[Kind::MEMBERS][QUERY_VECTORS + 1];
  float scores[SPLIT_K][8 * N_TILES][Kind::BLOCK + 4];
  uint16 weights[8 * N_TILES][Kind::BLOCK + 8];
  float fades[8 * N_TILES], inverse_masses[8 * N_TILES];
};

template <class Kind>
class DecodeAttention {
  using Type = typename Kind::Type;
  using Storage = AttentionStorage<Kind>;
  using Stage = typename Storage::Stage;
  static constexpr int BLOCK = Kind::BLOCK, MEMBERS = Kind::MEMBERS, N_TILES = Storage::N_TILES;
  static constexpr int KEY_VECTORS = Storage::KEY_VECTORS, VALUE_VECTORS = Storage::VALUE_VECTORS;
  static constexpr int M_TILES = ceil_divide(Kind::VALUE_WIDTH, 16 * ATTENTION_WARPS);  // a warp's
  static constexpr int QUERY_VECTORS = Storage::QUERY_VECTORS;
  static constexpr int RUNS = ceil_divide(QUERY_VECTORS, 4 * Storage::SPLIT_K);
  static constexpr int PARTS = Kind::GROUP / MEMBERS, TASKS = Kind::KV_HEADS * PARTS;

  const AttentionArguments& arguments_;
  Storage& shared_;
  const int warp_ = warp_index(), lane_ = lane_index();
  const int task_ = blockIdx.x % TASKS, kv_head_ = task_ / PARTS;
  const int split_ = blockIdx.x / TASKS % arguments_.splits;
  const int sequence_ = blockIdx.x / TASKS / arguments_.splits;
  const int position_ = arguments_.positions[sequence_];
  const int* pages_ = arguments_.pages + arguments_.firsts[sequence_];
  // The softmax of the heads `warp_ + 8 * tile`, in powers of 2. Each lane has a part of the mass.
  float peaks_[N_TILES], masses_[N_TILES];
  float sums_[M_TILES][N_TILES][4] = {};

  int64 slot_of(int token) const {
    const int64 page = pages_[token / Kind::PAGE];
    return int64(kv_head_) * arguments_.capacity + page * Kind::PAGE + token % Kind::PAGE;
  }

  // Eight lanes copy each row. Those from `count` on become zeros.
  void load_block(Stage& stage, int newest, int count) const {
#pragma unroll
    for (int first = 0; first < BLOCK; first += 4 * ATTENTION_WARPS) {
      const int row = first + 4 * warp_ + lane_ / 8;
      if (newest - row == position_) continue;
      const int64 slot = row < count ? slot_of(newest - row) : 0;
      const auto copy = [&](uint4* to, const uint8* cache, int vectors) {
#pragma unroll
        for (int run = 0; run < vectors; run += 8) {
          const int at = run + lane_ % 8;
          if (at < vectors)
            cp_async_or_zero(shared_address(to + at), cache + 16 * (slot * vectors + at),
                             row < count);
        }
      };
      copy(stage[row], arguments_.cached_keys, KEY_VECTORS);
      copy(stage[row] + KEY_VECTORS, arguments_.cached_values, VALUE_VECTORS);
    }
  }

  template <int VECTORS>
  void load_head(uint4* row, const HeadTensor& heads, int head) const {
    const uint8* from = heads.at(sequence_, head);
    for (int at = lane_; at < VECTORS; at += 32) cp_async(shared_address(row + at), from + 16 * at);
  }

  template <int VECTORS>
  void store_head(uint8* cache, int64 slot, const uint4* row) const {
    if (task_ % PARTS) return;
    uint4* to = reinterpret_cast<uint4*>(cache) + slot * VECTORS;
    for (int at = lane_; at < VECTORS; at += 32) to[at] = row[at];
  }

  // Waits for the projection. A warp takes each new head.
  void take_new_heads() {
    const float2* angles = arguments_.angles + sequence_ * Kind::PAIRS;
    const bool takes_key = split_ == 0 && warp_ == 7, takes_value = split_ == 0 && warp_ == 6;
    const float epsilon = arguments_.epsilon;
    const typename Kind::QueryTransform for_queries(arguments_.query_gain, angles);
    const typename Kind::KeyTransform for_keys(arguments_.key_gain, angles);
    const typename Kind::ValueTransform for_values(arguments_.value_gain, nullptr);
    const int64 slot = slot_of(position_);
    uint4 *key = shared_.stages[0][0], *value = key + KEY_VECTORS;
    pdl_launch_dependents();
    pdl_wait();

    for (int member = warp_; member < MEMBERS; member += ATTENTION_WARPS) {
      load_head<QUERY_VECTORS>(shared_.queries[member], arguments_.queries,
                               task_ * MEMBERS + member);
    }
    if (takes_key) load_head<KEY_VECTORS>(key, arguments_.keys, kv_head_);
    if (takes_value) load_head<VALUE_VECTORS>(value, arguments_.values, kv_head_);
    cp_async_commit();
    cp_async_wait<0>();
    __syncwarp();
    for (int member = warp_; member < MEMBERS; member += ATTENTION_WARPS) {
      for_queries.apply(shared_.queries[member], epsilon);
    }
    if (takes_key) {
      for_keys.apply(key, epsilon);
      store_head<KEY_VECTORS>(arguments_.cached_keys, slot, key);
    } else if (takes_value) {
      for_values.apply(value, epsilon);
      store_head<VALUE_VECTORS>(arguments_.cached_values, slot, value);
    }
  }

  void start_softmax() {
#pragma unroll
    for (int tile = 0; tile < N_TILES; ++tile) {
      peaks_[tile] = MINUS_INFINITY, masses_[tile] = 0;
      if constexpr (!same_type<typename Kind::Sink, Absent>) {
        if (split_) continue;
        const int head = task_ * MEMBERS + min(8 * tile + warp_, MEMBERS - 1);
        peaks_[tile] = LOG2_E * load_float<typename Kind::Sink>(arguments_.sinks, head);
        masses_[tile] = lane_ == 0;
      }
    }
  }

  // For the scores, a warp takes 16 tokens, and every SPLIT_K-th run of 32 columns.
  int part() const { return warp_ / (BLOCK / 16); }
  int first_vector(int run) const { return 4 * (run * Storage::SPLIT_K + part()); }
  // Only the last can be missing. A test of the others would keep their loads from overlapping.
  bool has_run(int run) const {
    return 4 * (run + 1) * Storage::SPLIT_K <= QUERY_VECTORS || first_vector(run) < QUERY_VECTORS;
  }

  void multiply_keys(const Stage& stage) {
    const int first_token = warp_ % (BLOCK / 16) * 16;
    float scores[N_TILES][4] = {};
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      if (!has_run(run)) break;
      uint32 keys[2][4], queries[N_TILES][4];
      const uint4* row = stage[first_token + lane_ % 16] + first_vector(run) + lane_ / 16;
      ldmatrix(keys[0], shared_address(row)), ldmatrix(keys[1], shared_address(row + 2));
#pragma unroll
      for (int tile = 0; tile < N_TILES; ++tile) {
        const uint4* query = shared_.queries[min(8 * tile + lane_ % 8, MEMBERS - 1)];
        ldmatrix(queries[tile], shared_address(query + first_vector(run) + lane_ / 8));
      }
#pragma unroll
      for (int each = 0; each < 2 * N_TILES; ++each) {
        const int tile = each % N_TILES, step = each / N_TILES;
        Type::mma(scores[tile], keys[step], queries[tile] + 2 * step);
      }
    }
#pragma unroll
    for (int each = 0; each < 4 * N_TILES; ++each) {
      const int member = each / 4 * 8 + lane_ % 4 * 2 + each % 2;
      shared_.scores[part()][member][first_token + lane_ / 4 + each % 4 / 2 * 8] =
          scores[each / 4][each % 4];
    }
  }

  float exponent_of(int member, int token) const {
    float score = 0;
#pragma unroll
    for (const auto& part : shared_.scores) score += part[member][token];
    score *= arguments_.scale;
    if constexpr (Kind::SOFTCAP > 0) score = Kind::SOFTCAP * tanhf(score / Kind::SOFTCAP);
    return score * LOG2_E;
  }

  // A warp takes a head, and its lanes the tokens.
  void weigh(int count, bool is_last) {
#pragma unroll
    for (int tile = 0; tile < N_TILES; ++tile) {
      const int member = 8 * tile + warp_;
      float exponents[BLOCK / 32], peak = peaks_[tile];
#pragma unroll
      for (int run = 0; run < BLOCK / 32; ++run) {
        const int token = 32 * run + lane_;
        const float exponent = exponent_of(member, token);
        exponents[run] = token < count ? exponent : MINUS_INFINITY;
        peak = fmaxf(peak, exponents[run]);
      }
      peak = value_of(__reduce_max_sync(ALL_LANES, key_of(peak)));
      const float fade = exp2f(peaks_[tile] - peak);
      peaks_[tile] = peak, masses_[tile] *= fade;
#pragma unroll
      for (int run = 0; run < BLOCK / 32; ++run) {
        const float weight = exp2f(exponents[run] - peak);
        masses_[tile] += weight;
        store_float<Type>(shared_.weights[member], 32 * run + lane_, weight);
      }
      if (lane_ == 0) shared_.fades[member] = fade;
    }
    if (!is_last) return;
#pragma unroll
    for (int tile = 0; tile < N_TILES; ++tile) {
      const int member = 8 * tile + warp_;
      const float mass = warp_sum(masses_[tile]);
      if (lane_) continue;
      shared_.inverse_masses[member] = __fdividef(1, mass);
      if (member < MEMBERS) arguments_.masses[result_row(member)] = peaks_[tile] + __log2f(mass);
    }
  }

  int first_column(int m_tile) const { return 16 * (m_tile * ATTENTION_WARPS + warp_); }
  bool has_tile(int m_tile) const {
    constexpr int WHOLE = Kind::VALUE_WIDTH / (16 * ATTENTION_WARPS);
    return m_tile < WHOLE || first_column(m_tile) < Kind::VALUE_WIDTH;
  }

  // A warp takes some of the values' columns, over all the tokens.
  void multiply_values(const Stage& stage) {
#pragma unroll
    for (int each = 0; each < 4 * N_TILES; ++each) {
      const float fade = shared_.fades[each / 4 * 8 + lane_ % 4 * 2 + each % 2];
#pragma unroll
      for (auto& sums : sums_) sums[each / 4][each % 4] *= fade;
    }
#pragma unroll
    for (int first = 0; first < BLOCK; first += 32) {
      uint32 weights[N_TILES][4], values[4];
#pragma unroll
      for (int tile = 0; tile < N_TILES; ++tile) {
        ldmatrix(weights[tile],
                 shared_address(shared_.weights[8 * tile + lane_ % 8] + first + lane_ / 8 * 8));
      }
#pragma unroll
      for (int each = 0; each < 2 * M_TILES; ++each) {
        const int m_tile = each % M_TILES, step = each / M_TILES;
        if (!has_tile(m_tile)) continue;
        const uint4* row = stage[first + 16 * step + lane_ / 16 * 8 + lane_ % 8] + KEY_VECTORS;
        ldmatrix_transposed(values, shared_address(row + first_column(m_tile) / 8 + lane_ / 8 % 2));
#pragma unroll
        for (int tile = 0; tile < N_TILES; ++tile) {
          Type::mma(sums_[m_tile][tile], values, weights[tile] + 2 * step);
        }
      }
    }
  }

  int result_row(int member) const {
    return ((sequence_ * TASKS + task_) * MEMBERS + member) * arguments_.splits + split_;
  }

  void store_sums() const {
#pragma unroll
    for (int each = 0; each < 4 * N_TILES; ++each) {
      const int member = each / 4 * 8 + lane_ % 4 * 2 + each % 2;
      if (member >= MEMBERS) continue;
      float* row = arguments_.partials + int64(result_row(member)) * Kind::VALUE_WIDTH;
#pragma unroll
      for (int m_tile = 0; m_tile < M_TILES; ++m_tile) {
        if (!has_tile(m_tile)) continue;
        row[first_column(m_tile) + lane_ / 4 + each % 4 / 2 * 8] =
            sums_[m_tile][each / 4][each % 4] * shared_.inverse_masses[member];
      }
    }
  }

 public:
  DecodeAttention(const AttentionArguments& arguments, Storage& shared)
      : arguments_(arguments), shared_(shared) {}

  void run() {
    const auto [seen, share] = Shares<Kind>(arguments_, position_);
    const int newest = position_ - split_ * share, count = min(share, seen - split_ * share);
    if (count <= 0) return;
#pragma unroll
    for (int stage = 0; stage < Kind::STAGES; ++stage) {
      const int done = stage * BLOCK;
      if (done < count) load_block(shared_.stages[stage], newest - done, count - done);
    }
    start_softmax();
    take_new_heads();

    for (int done = 0; done < count; done += BLOCK) {
      Stage& stage = shared_.stages[done / BLOCK % Kind::STAGES];
      cp_async_wait<Kind::STAGES - 1>();
      __syncthreads();
      multiply_keys(stage);
      __syncthreads();
      weigh(count - done, count - done <= BLOCK);
      __syncthreads();
      multiply_values(stage);
      if (const int ahead = done + Kind::STAGES * BLOCK; ahead < count) {
        __syncthreads();
        load_block(stage, newest - ahead, count - ahead);
      }
      cp_async_commit();
    }
    store_sums();
  }
};

template <class Kind>
inline void decode_attention(const AttentionArguments& arguments) {
  extern __shared__ __align__(16) uint4 storage[];
  DecodeAttention<Kind>(arguments, *reinterpret_cast<AttentionStorage<Kind>*>(storage)).run();
}
