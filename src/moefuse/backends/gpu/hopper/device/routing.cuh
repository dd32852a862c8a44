// One warp chooses one token's experts; see spec.Routing.
#pragma once

#include "activation.cuh"

constexpr float MINUS_INFINITY = __builtin_bit_cast(float, 0xff800000);
constexpr int UNAVAILABLE = -2147483647 - 1;  // below the key of every float

// An integer that orders as the float does, since its maximum over a warp is one instruction.
inline int key_of(float value) {
  const int bits = __float_as_int(fmaxf(value, MINUS_INFINITY) + 0.0f);  // NaN is last, -0 is 0
  return bits ^ (bits >> 31 & 0x7fffffff);
}

inline float value_of(int key) { return __int_as_float(key ^ (key >> 31 & 0x7fffffff)); }

// The sum over the first `LANES` lanes, for those lanes. The others must hold zero.
template <int LANES = 32>
inline float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < min(LANES, 32); distance *= 2) {
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  }
  return value;
}

// A lane's experts, with the best `SORTED` in order at the front. Earlier ones win ties.
template <int COUNT, int TOP_K>
struct Candidates {
  // A lane seldom holds 3 of the choices. With 512 experts, sorting for all 10 cost a fifth more.
  static constexpr bool SORTS_AGAIN = COUNT > 8 && TOP_K > 3;
  static constexpr int SORTED = SORTS_AGAIN ? 3 : COUNT < TOP_K ? COUNT : TOP_K;
  int keys[COUNT], experts[COUNT], taken;

  void sort() {
    taken = 0;
#pragma unroll
    for (int front = 0; front < SORTED; ++front) {
#pragma unroll
      for (int later = COUNT - 1; later > front; --later) {
        const int key = keys[later], expert = experts[later], before = later - 1;
        const bool rises = key > keys[before];
        keys[later] = min(key, keys[before]), keys[before] = max(key, keys[before]);
        experts[later] = rises ? experts[before] : expert;
        experts[before] = rises ? expert : experts[before];
      }
    }
  }

  // Removes the warp's best expert, and gives it to every lane. The lowest lane wins a tie.
  int take_best() {
    if (SORTS_AGAIN && __any_sync(ALL_LANES, taken == SORTED)) sort();
    const uint32 tied = __ballot_sync(ALL_LANES, keys[0] == __reduce_max_sync(ALL_LANES, keys[0]));
    const int best = __shfl_sync(ALL_LANES, experts[0], __ffs(tied) - 1);
    if ((tied & -tied) == 1u << lane_index()) {
#pragma unroll
      for (int each = 1; each < SORTED; ++each)
        keys[each - 1] = keys[each], experts[each - 1] = experts[each];
      keys[SORTED - 1] = UNAVAILABLE, ++taken;
    }
    return best;
  }
};

// `Rule` has EXPERTS, TOP_K, GROUPS, TOP_GROUPS, SOFTMAX, SUMS_TWO, RENORMALIZE, BIASED and Logit.
// A token has PITCH logits. Its SHARED experts follow its choices; see `Backend.moe`.
// Lanes hold the experts in order: several lanes to a group, or several groups to a lane.
template <class Rule>
class Router {
  static constexpr int GROUP_SIZE = Rule::EXPERTS / Rule::GROUPS;
  static constexpr int lanes_per_group(int lanes = 32) {
    return lanes == 1 || lanes * Rule::GROUPS <= 32 ? lanes : lanes_per_group(lanes / 2);
  }
  static constexpr int LANES = lanes_per_group();
  static constexpr int OWN_GROUPS = ceil_divide(Rule::GROUPS, 32);
  static constexpr int MEMBERS = ceil_divide(GROUP_SIZE, LANES);  // of a group, in one lane
  static constexpr int VALUES = OWN_GROUPS * MEMBERS;

  static int group_of(int index) { return lane_index() / LANES * OWN_GROUPS + index / MEMBERS; }
  static int member_of(int index) { return lane_index() % LANES * MEMBERS + index % MEMBERS; }
  static int expert_of(int index) { return group_of(index) * GROUP_SIZE + member_of(index); }
  static bool is_real(int index) {
    return group_of(index) < Rule::GROUPS && member_of(index) < GROUP_SIZE;
  }

  // A lane's part of a row of an aligned tensor, in the widest loads that its place allows.
  template <class Type>
  static void load(float (&values)[VALUES], const Type* row, float missing) {
    constexpr int BYTES = (MEMBERS | GROUP_SIZE | Rule::PITCH) * sizeof(Type) | 16;
    constexpr int LENGTH = (BYTES & -BYTES) / sizeof(Type);
    struct alignas(LENGTH * sizeof(Type)) Vector {
      Type values[LENGTH];
    };
#pragma unroll
    for (int first = 0; first < VALUES; first += LENGTH) {
      const bool real = is_real(first);
      const Vector vector = *reinterpret_cast<const Vector*>(row + (real ? expert_of(first) : 0));
#pragma unroll
      for (int each = 0; each < LENGTH; ++each) {
        values[first + each] = real ? to_float(vector.values[each]) : missing;
      }
    }
  }

  // Turns any of one token's logits into its score.
  struct Scorer {
    float largest, inverse;

    explicit Scorer(const float (&logits)[VALUES]) {
      if constexpr (Rule::SOFTMAX) {
        float total = 0;
        largest = logits[0];
#pragma unroll
        for (int index = 1; index < VALUES; ++index) largest = fmaxf(largest, logits[index]);
        largest = value_of(__reduce_max_sync(ALL_LANES, key_of(largest)));
#pragma unroll
        for (int index = 0; index < VALUES; ++index) total += __expf(logits[index] - largest);
        inverse = __fdividef(1, warp_sum(total));
      }
    }
    float operator()(float logit) const {
      return Rule::SOFTMAX ? __expf(logit - largest) * inverse : sigmoid(logit);
    }
  };

  static int group_strength(const int* keys) {
    int first = UNAVAILABLE, second = UNAVAILABLE;
#pragma unroll
    for (int member = 0; member < MEMBERS; ++member) {
      second = max(second, min(first, keys[member]));
      first = max(first, keys[member]);
    }
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
      const int other = __shfl_xor_sync(ALL_LANES, first, distance);
      second = max(max(second, __shfl_xor_sync(ALL_LANES, second, distance)), min(first, other));
      first = max(first, other);
    }
    if (!Rule::SUMS_TWO || first == UNAVAILABLE) return first;
    return key_of(value_of(first) + value_of(second));
  }

  static void drop_groups(int (&keys)[VALUES]) {
    int strengths[OWN_GROUPS], beaten_by[OWN_GROUPS] = {};
#pragma unroll
    for (int own = 0; own < OWN_GROUPS; ++own)
      strengths[own] = group_strength(keys + own * MEMBERS);
    // Counting each group's betters takes independent shuffles; picking winners would be a chain.
#pragma unroll 8
    for (int holder = 0; holder < ceil_divide(Rule::GROUPS, OWN_GROUPS); ++holder) {
#pragma unroll
      for (int theirs = 0; theirs < OWN_GROUPS; ++theirs) {
        const int rival = __shfl_sync(ALL_LANES, strengths[theirs], holder * LANES);
#pragma unroll
        for (int own = 0; own < OWN_GROUPS; ++own) {
          const bool earlier = holder * OWN_GROUPS + theirs < group_of(own * MEMBERS);
          beaten_by[own] += rival > strengths[own] || (rival == strengths[own] && earlier);
        }
      }
    }
#pragma unroll
    for (int index = 0; index < VALUES; ++index) {
      if (beaten_by[index / MEMBERS] >= Rule::TOP_GROUPS) keys[index] = UNAVAILABLE;
    }
  }

 public:
  static constexpr int SLOTS = Rule::TOP_K + Rule::SHARED;
  static_assert(Rule::SHARED == 0 || SLOTS <= 32);

  // Calls `emit(place, expert, weight)` in lane `place % 32`, for each of the token's slots.
  template <class Emit>
  static void route(const void* all_logits, const float* bias, float scale, int token, Emit emit) {
    const auto* row =
        static_cast<const typename Rule::Logit*>(all_logits) + int64(token) * Rule::PITCH;
    float logits[VALUES], biases[VALUES] = {};
    load(logits, row, MINUS_INFINITY);
    if constexpr (Rule::BIASED) load(biases, bias, 0);
    const float gate = Rule::PITCH > Rule::EXPERTS ? sigmoid(to_float(row[Rule::EXPERTS])) : 1;
    const Scorer score(logits);
    Candidates<VALUES, Rule::TOP_K> candidates;
#pragma unroll
    for (int index = 0; index < VALUES; ++index) {
      // Where logits rank as the scores do, they also tell apart scores that round to one value.
      const bool by_score = Rule::BIASED || Rule::GROUPS > 1;
      const float ranking = by_score ? score(logits[index]) + biases[index] : logits[index];
      candidates.keys[index] = is_real(index) ? key_of(ranking) : UNAVAILABLE;
      candidates.experts[index] = expert_of(index);
    }
    if constexpr (Rule::GROUPS > 1) drop_groups(candidates.keys);
    candidates.sort();

    constexpr int ROUNDS = ceil_divide(Rule::TOP_K, 32);
    int experts[ROUNDS];
    float weights[ROUNDS], total = 0;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int places = min(32, Rule::TOP_K - 32 * round);
      experts[round] = 0;
#pragma unroll(Rule::TOP_K <= 16 && !decltype(candidates)::SORTS_AGAIN ? 16 : 1)
      for (int place = 0; place < places; ++place) {
        const int best = candidates.take_best();
        if (place == lane_index()) experts[round] = best;
      }
      // Reading a chosen logit again costs less than carrying every score through the sort.
      total += weights[round] = lane_index() < places ? score(to_float(row[experts[round]])) : 0;
    }
    if constexpr (Rule::RENORMALIZE)
      scale = __fdividef(scale, warp_sum<Rule::TOP_K>(total) + Rule::EPSILON);
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int place = 32 * round + lane_index();
      const bool is_shared = Rule::SHARED && place >= Rule::TOP_K;
      const int expert = is_shared ? Rule::EXPERTS + place - Rule::TOP_K : experts[round];
      if (place < SLOTS) emit(place, expert, is_shared ? gate : weights[round] * scale);
    }
  }
};

struct RouteArguments {
  const void* logits;
  const float* bias;
  float* weights;
  int* ids;
  float scale;
  int tokens;
};

template <class Rule>
inline void route_tokens(const RouteArguments& arguments) {
  pdl_launch_dependents();
  pdl_wait();
  const int token = blockIdx.x * (blockDim.x / 32) + warp_index();
  if (token >= arguments.tokens) return;
  Router<Rule>::route(arguments.logits, arguments.bias, arguments.scale, token,
                      [&](int place, int expert, float weight) {
                        const int64 slot = int64(token) * Router<Rule>::SLOTS + place;
                        arguments.weights[slot] = weight, arguments.ids[slot] = expert;
                      });
}
