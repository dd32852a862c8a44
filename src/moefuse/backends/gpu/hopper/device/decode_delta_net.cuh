// A single token's gated delta net, with a CTA for each value head; delta_net.py has the rule and
// the state's layout. The state reaches the registers while the projection still runs.
#pragma once

#include "head_tensor.cuh"
#include "routing.cuh"

constexpr int DELTA_THREADS = 512;

struct DeltaArguments {
  float* states;
  const int* slots_before;
  const int* slots_after;
  HeadTensor queries;
  HeadTensor keys;
  HeadTensor values;
  HeadTensor gates;
  HeadTensor strengths;
  HeadTensor steps;
  const void* filters;
  const void* log_rates;
  const void* step_bias;
  const void* gain;
  void* out;
  float epsilon;
};

// For each lane of a warp.
template <int LENGTH>
inline float warp_dot(const float* first, const float* second) {
  float sum = 0;
#pragma unroll
  for (int at = lane_index(); at < LENGTH; at += 32) sum += first[at] * second[at];
  return warp_sum(sum);
}

// One thread's channel of the convolution: a query's, a key's or a value's column.
template <class Net>
class Channel {
  static constexpr int KEY = Net::KEY_DIM, VALUE = Net::VALUE_DIM, TAPS = Net::TAPS;

  const int place_ = min(int(threadIdx.x), WIDTH - 1);
  const void* input_;
  float filter_[TAPS], window_[TAPS];

 public:
  static constexpr int WIDTH = 2 * KEY + VALUE;

  Channel(const DeltaArguments& arguments, int token, int head, const float* history) {
    const int field = min(place_ / KEY, 2), key_head = head / Net::GROUP;
    const int column = place_ - field * KEY + (field == 2 ? head % Net::GROUP * VALUE : 0);
    const int channel =
        field * Net::KEY_HEADS * KEY + column + key_head * (field == 2 ? Net::GROUP * VALUE : KEY);
    const HeadTensor& given =
        field == 0 ? arguments.queries : (field == 1 ? arguments.keys : arguments.values);
    input_ = given.at(token, key_head) + 2 * column;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      filter_[tap] = load_float<typename Net::Filter>(arguments.filters, channel * TAPS + tap);
      if (tap < TAPS - 1) window_[tap] = history[tap * WIDTH + place_];
    }
  }

  void convolve(float* convolved, float* history) {
    window_[TAPS - 1] = load_float<typename Net::Type>(input_, 0);
    if (threadIdx.x >= WIDTH) return;
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      sum += filter_[tap] * window_[tap];
      if (tap) history[(tap - 1) * WIDTH + place_] = window_[tap];
    }
    convolved[place_] = sum * sigmoid(sum);
  }
};

// With S the faded state, the output (S + k δ)ᵀq is Sᵀq + δ (k·q), so one pass over S gives both δ
// and the output. A thread holds four columns of every ROW_GROUPS-th row.
template <class Net>
inline void decode_delta_net(const DeltaArguments& arguments) {
  using Type = typename Net::Type;
  constexpr int KEY = Net::KEY_DIM, VALUE = Net::VALUE_DIM, ROW_GROUPS = 4 * DELTA_THREADS / VALUE;
  constexpr int ROWS = ceil_divide(KEY, ROW_GROUPS);
  __shared__ float convolved[Channel<Net>::WIDTH], outputs[VALUE];
  __shared__ __align__(16) float recalls[ROW_GROUPS][VALUE], reads[ROW_GROUPS][VALUE],
      deltas[VALUE];
  const int head = blockIdx.x % Net::HEADS, token = blockIdx.x / Net::HEADS, thread = threadIdx.x;
  const int key_head = head / Net::GROUP, member = head % Net::GROUP, column = thread % VALUE;
  const auto state_in = [&](const int* slots) {
    return arguments.states + (int64(slots[token]) * Net::HEADS + head) * Net::STATE;
  };
  float *before = state_in(arguments.slots_before), *after = state_in(arguments.slots_after);
  const auto row_of = [&](int index) { return index * ROW_GROUPS + thread / (VALUE / 4); };

  float4 state[ROWS] = {};
#pragma unroll
  for (int index = 0; index < ROWS; ++index) {
    if (row_of(index) < KEY)
      state[index] = reinterpret_cast<float4*>(before)[index * DELTA_THREADS + thread];
  }
  Channel<Net> channel(arguments, token, head, before + KEY * VALUE);
  const float rate = __expf(load_float<typename Net::Rate>(arguments.log_rates, head));
  const float bias = load_float<typename Net::Bias>(arguments.step_bias, head);
  const float gain = load_float<typename Net::Gain>(arguments.gain, column);
  pdl_launch_dependents();
  pdl_wait();

  const float gate = load_float<Type>(arguments.gates.at(token, key_head), member * VALUE + column);
  const float strength = load_float<Type>(arguments.strengths.at(token, key_head), member);
  const float step = load_float<Type>(arguments.steps.at(token, key_head), member) + bias;
  channel.convolve(convolved, after + KEY * VALUE);
  const float fade = __expf(-rate * (fmaxf(step, 0) + log1pf(__expf(-fabsf(step)))));
  __syncthreads();

  const float *query = convolved, *key = query + KEY, *value = key + KEY;
  float4 recall = {}, read = {};
#pragma unroll
  for (int index = 0; index < ROWS; ++index) {
    const int row = min(row_of(index), KEY - 1);  // past the end, the state is zeros
    add_multiple(recall, state[index], key[row]), add_multiple(read, state[index], query[row]);
  }
  reinterpret_cast<float4*>(recalls)[thread] = recall;
  reinterpret_cast<float4*>(reads)[thread] = read;
  __syncthreads();

  if (warp_index() < ceil_divide(VALUE, 32)) {
    const float key_scale = rsqrtf(warp_dot<KEY>(key, key) + Net::EPSILON);
    const float query_scale = rsqrtf((warp_dot<KEY>(query, query) + Net::EPSILON) * KEY);
    const float overlap = warp_dot<KEY>(query, key);
    float recalled = 0, output = 0;
#pragma unroll 16
    for (int group = 0; group < ROW_GROUPS; ++group) {
      recalled += recalls[group][column], output += reads[group][column];
    }
    const float delta =
        key_scale * sigmoid(strength) * (value[column] - key_scale * fade * recalled);
    if (thread < VALUE) {
      deltas[column] = delta;
      outputs[column] = query_scale * (fade * output + overlap * delta);
    }
  }
  __syncthreads();

  const float4 delta = reinterpret_cast<float4*>(deltas)[thread % (VALUE / 4)];
#pragma unroll
  for (int index = 0; index < ROWS; ++index) {
    if (row_of(index) >= KEY) break;
    float4 row = {};
    add_multiple(row, state[index], fade), add_multiple(row, delta, key[row_of(index)]);
    reinterpret_cast<float4*>(after)[index * DELTA_THREADS + thread] = row;
  }
  if (warp_index() >= ceil_divide(VALUE, 32)) return;
  const float scale = rsqrtf(warp_dot<VALUE>(outputs, outputs) / VALUE + arguments.epsilon);
  const float result = outputs[column] * scale * gain * gate * sigmoid(gate);
  if (thread < VALUE) store_float<Type>(arguments.out, blockIdx.x * VALUE + column, result);
}
