// Where a call's choices of experts come from: from its caller, or from routing its logits.
// A *slot* is one choice of one token. Its expert is a position on this device, or -1 for none.
#pragma once

#include "routing.cuh"

struct Choices {
  const void* source;   // logits, or ids
  const void* weights;  // the selection bias, or the slots' weights
  const void* expert_map;
  float scale;
  int mapped;  // entries in the map
  int experts;
  int tokens;
};

template <class Entry>
inline int local_expert(const Choices& choices, int64 id) {
  if constexpr (!same_type<Entry, Absent>) {
    id = id >= 0 && id < choices.mapped ? static_cast<const Entry*>(choices.expert_map)[id] : -1;
  }
  return id >= 0 && id < choices.experts ? id : -1;
}

// In both sources, a warp calls `choose` for a token, and lane `place % 32` calls `emit`.

template <int TOP_K_, class Id, class Weight_, class Entry>
struct Given {
  using Weight = Weight_;
  static constexpr int TOP_K = TOP_K_;
  static constexpr bool ROUTES = false;

  static int expert(const Choices& choices, int slot) {
    return local_expert<Entry>(choices, static_cast<const Id*>(choices.source)[slot]);
  }

  template <class Emit>
  static void choose(const Choices& choices, int token, Emit emit) {
    for (int place = lane_index(); place < TOP_K; place += 32) {
      const int slot = token * TOP_K + place;
      emit(place, expert(choices, slot), load_float<Weight>(choices.weights, slot));
    }
  }
};

template <class Rule, class Entry>
struct Routed {
  static constexpr int TOP_K = Router<Rule>::SLOTS;
  static constexpr bool ROUTES = true;

  template <class Emit>
  static void choose(const Choices& choices, int token, Emit emit) {
    const float* bias = static_cast<const float*>(choices.weights);
    Router<Rule>::route(choices.source, bias, choices.scale, token,
                        [&](int place, int id, float weight) {
                          emit(place, local_expert<Entry>(choices, id), weight);
                        });
  }
};
