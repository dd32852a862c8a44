// Checks the core against plain double-precision loops, where PyTorch is not at hand: on another
// architecture, under emulation.
//
//   check FASTEST [OTHER...]    the instruction sets that this CPU should offer, or emulated-amx
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "attention/attention.h"
#include "gemm/rounding.h"
#include "model/moe.h"

namespace moefuse::portable {
void gemm_with_emulated_amx(const GemmTile& product);
}

using namespace moefuse;

namespace {

using Exact = std::vector<double>;

std::mt19937 generator;
int checks = 0, failures = 0;

std::vector<float> random_floats(Index count) {
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

void expect(const std::string& name, const std::vector<float>& actual, const Exact& expected,
            double limit) {
  double distance = 0, size = 0;
  for (std::size_t index = 0; index < expected.size(); ++index) {
    distance += std::pow(actual[index] - expected[index], 2);
    size += std::pow(expected[index], 2);
  }
  ++checks;
  if (std::sqrt(distance / size) < limit) return;
  ++failures;
  std::printf("%s: relative error %g\n", name.c_str(), std::sqrt(distance / size));
}

// Random floats of some type, between 1/16 and 1 in size, put together from their fields.
struct Stored {
  Stored(Element type, Index count) : type(type) {
    const int fraction_bits = type == Element::float32 ? 23 : type == Element::float16 ? 10 : 7;
    const int bits = bits_of(type), bias = type == Element::float16 ? 15 : 127;
    while (std::ssize(values) < count) {
      const std::uint32_t sign = generator() % 2, fraction = generator() % (1 << fraction_bits);
      const int exponent = -1 - generator() % 4;
      const std::uint32_t word = sign << (bits - 1) | (bias + exponent) << fraction_bits | fraction;
      for (int shift = 0; shift < bits; shift += 8) bytes.push_back(word >> shift);
      values.push_back(std::ldexp(1 + std::ldexp(fraction, -fraction_bits), exponent) *
                       (sign ? -1 : 1));
    }
  }

  Element type;
  std::vector<Byte> bytes;
  Exact values;
};

// The value of a code with a sign, an exponent and a fraction, as IEEE 754 reads them.
double small_float(int code, int exponent_bits, int fraction_bits) {
  const int exponent = code >> fraction_bits & ((1 << exponent_bits) - 1);
  const double fraction = std::ldexp(code % (1 << fraction_bits), -fraction_bits);
  const int power = std::max(exponent, 1) - (1 << (exponent_bits - 1)) + 1;
  return std::ldexp(fraction + (exponent > 0), power) *
         (code >> (exponent_bits + fraction_bits) ? -1 : 1);
}

Byte random_e4m3() { return generator() % 127 + generator() % 2 * 128; }  // all but NaN

struct RandomMatrix {
  RandomMatrix(ThreadPool& pool, const Layout& layout, Index experts)
      : layout(layout), experts(experts), data(experts * layout.expert_bytes) {
    const Format& format = layout.format;
    const Index rows = experts * layout.parts * layout.rows,
                levels = 1 << bits_of(format.element) % 16;
    if (format.element == Element::fp8 || format.element == Element::fp4) {
      pack_small_floats(pool, rows);
      return;
    }
    if (!is_integer(format.element)) {
      const Stored floats(format.element, rows * layout.columns);
      pack(pool, layout, experts, {floats.bytes.data(), nullptr, nullptr}, data.data());
      values = floats.values;
      return;
    }
    const int lowest = format.element == Element::int6 ? 96 : 0;
    const Stored scales(format.scale_type, rows * layout.groups);
    std::vector<Byte> codes(rows * layout.columns),
        zeros(rows * layout.groups, lowest + levels / 2);
    for (Byte& zero : zeros) zero = format.has_zeros ? generator() % levels : zero;
    for (Index index = 0; index < std::ssize(codes); ++index) {
      const Index group =
          index / layout.columns * layout.groups + index % layout.columns / layout.group_columns;
      codes[index] = lowest + generator() % levels;
      values.push_back((codes[index] - zeros[group]) * scales.values[group]);
    }
    pack(pool, layout, experts, {codes.data(), scales.bytes.data(), zeros.data()}, data.data());
  }

  void pack_small_floats(ThreadPool& pool, Index rows) {
    const Format& format = layout.format;
    const bool is_fp8 = format.element == Element::fp8, is_e4m3 = format.scale_type == Element::fp8;
    Stored scales(format.scale_type, is_fp8 ? rows * layout.groups : 0);
    while (std::ssize(scales.values) < rows * layout.groups) {
      // AMX joins two groups whose exponents are within 3 in all rows. The second pair just misses.
      const int exponents = std::ssize(scales.values) % layout.groups / 2 == 1 ? 5 : 4;
      const Byte code = is_e4m3 ? random_e4m3() : 120 + generator() % exponents;
      scales.bytes.push_back(code);
      scales.values.push_back(is_e4m3 ? small_float(code, 4, 3) : std::ldexp(1, code - 127));
    }
    const Stored global(Element::float32, rows);
    std::vector<Byte> codes(rows * layout.columns);
    for (Index index = 0; index < std::ssize(codes); ++index) {
      const Index row = index / layout.columns, column = index % layout.columns;
      const Byte code = codes[index] = is_fp8 ? random_e4m3() : generator() % 16;
      values.push_back((is_fp8 ? small_float(code, 4, 3) : small_float(code, 2, 1)) *
                       scales.values[row * layout.groups + column / layout.group_columns] *
                       (format.has_global_scale ? global.values[row] : 1));
    }
    pack(pool, layout, experts, {codes.data(), scales.bytes.data(), nullptr, global.bytes.data()},
         data.data());
  }

  Matrix packed(bool int8_activations) const {
    return {layout, data.data(), experts, {}, int8_activations};
  }

  // Of the matrix with this number, counting each expert's parts in turn.
  template <class Value>
  Exact product(Index number, const Value* x) const {
    Exact y(layout.rows);
    const double* weight = &values[number * layout.rows * layout.columns];
    for (double& sum : y) {
      for (Index column = 0; column < layout.columns; ++column) sum += *weight++ * x[column];
    }
    return y;
  }

  Layout layout;
  Index experts;
  std::vector<Byte> data;
  Exact values;
};

void check_linear(const Processor& processor, Format format, bool int8_activations,
                  std::initializer_list<Index> token_counts = {1, 2, 3, 4, 5, 6, 13}) {
  constexpr Index rows = 75, columns = 328;
  const RandomMatrix weight(processor.pool, {format, 1, rows, columns}, 1);
  const int top = format.element == Element::fp4 ? 115 : 120;
  for (const Index tokens : token_counts) {
    // Whole numbers with `top` in each block, which rounding to int8 leaves as they are, provided
    // that it keeps the outliers apart.
    std::vector<float> x(tokens * columns), y(tokens * rows);
    for (Index index = 0; index < std::ssize(x); ++index) {
      x[index] = index % columns % 32 ? generator() % (2 * top + 1) - 1.0f * top : top;
      if (index % columns % 32 && index % 43 == 0) x[index] = index % 2 ? 20000.5f : -30000.5f;
    }
    Exact expected;
    for (Index token = 0; token < tokens; ++token) {
      for (double sum : weight.product(0, &x[token * columns])) expected.push_back(sum);
    }
    const Matrix matrix = weight.packed(int8_activations);
    project(processor, {{matrix, output(y.data())}}, input(x.data()), tokens);
    expect("linear of " + std::to_string(bits_of(format.element)) + " bits", y, expected, 1e-5);
    std::vector<float> alone(rows);
    project(processor, {{matrix, output(alone.data())}}, input(&x[(tokens - 1) * columns]), 1);
    expect("a token alone", alone, {y.end() - rows, y.end()}, 1e-30);
  }
}

void check_moe(const Processor& processor, bool int8_activations) {
  constexpr Index experts = 4, hidden = 136, width = 72, tokens = 20;
  const Format format{Element::int4, 32, Element::bfloat16, true};
  const RandomMatrix gate_up(processor.pool, {format, 2, width, hidden}, experts);
  const RandomMatrix down(processor.pool, {format, 1, hidden, width}, experts);
  auto x = random_floats(tokens * hidden);
  for (float& value : x) value /= 16;
  const auto logits = random_floats(tokens * experts);
  Exact expected(x.size());
  for (Index token = 0; token < tokens; ++token) {
    const float* own = &logits[token * experts];
    Index ids[] = {0, 1, 2, 3};
    std::ranges::sort(ids, [&](Index a, Index b) { return own[a] > own[b]; });
    for (const Index id : {ids[0], ids[1]}) {
      Exact gate = gate_up.product(2 * id, &x[token * hidden]);
      const Exact up = gate_up.product(2 * id + 1, &x[token * hidden]);
      for (Index row = 0; row < width; ++row) gate[row] *= up[row] / (1 + std::exp(-gate[row]));
      const double share = std::exp(own[id]) / (std::exp(own[ids[0]]) + std::exp(own[ids[1]]));
      const Exact y = down.product(id, gate.data());
      for (Index row = 0; row < hidden; ++row) expected[token * hidden + row] += share * y[row];
    }
  }
  const Bank bank{gate_up.packed(int8_activations),
                  down.packed(int8_activations),
                  {Activation::Kind::silu, INFINITY, 1},
                  {}};
  const Routing rule{2, Routing::Scoring::softmax, true, 1, 1, Routing::GroupScore::max, 1, 0};
  std::vector<float> y(x.size());
  moe(processor, bank, {rule, experts, nullptr}, input(logits.data()), input(x.data()), tokens,
      output(y.data()));
  expect("MoE layer", y, expected, int8_activations ? 0.03 : 1e-5);
}

// The last `tokens` of a sequence, whose slots run backwards.
void check_attention(const Processor& processor, Element type, Index tokens) {
  constexpr Index length = 170, group = 3, width = 48;
  Stored keys(type, length * width), values(type, length * width);
  const auto queries = random_floats(tokens * group * width);
  std::vector<Index> slots;
  std::vector<Range> spans;
  for (Index slot = length; slot--;) slots.push_back(slot);
  Exact expected(queries.size()), expected_logs;
  for (Index query = 0; query < tokens * group; ++query) {
    const Index end = length - tokens + query / group + 1;
    if (query % group == 0) spans.push_back({0, end});
    double total = 0, *sums = &expected[query * width];
    for (const Index slot : std::span(slots).first(end)) {
      double score = 0;
      for (Index i = 0; i < width; ++i)
        score += queries[query * width + i] * keys.values[slot * width + i];
      for (Index i = 0; i < width; ++i)
        sums[i] += std::exp(score) * values.values[slot * width + i];
      total += std::exp(score);
    }
    for (Index i = 0; i < width; ++i) sums[i] /= total;
    expected_logs.push_back(std::log(total));
  }
  const auto view = [&](Stored& stored) {
    return CacheView{stored.bytes.data(), type, width * bits_of(type) / 8, 0};
  };
  std::vector<float> out(queries.size()), log_totals(tokens * group);
  attend(processor, {group, 1, width, width}, {view(keys), view(values), slots.data(), spans},
         queries.data(), out.data(), log_totals.data());
  expect("attention", out, expected, 1e-5);
  expect("log-sum-exp", log_totals, expected_logs, 1e-5);
}

void check_rows(const Kernels& kernels, Element type) {
  constexpr Index width = 48, half = width / 2;
  const Stored weight(type, width);
  const Input gains{weight.bytes.data(), type};
  const auto x = random_floats(width), rotation = random_floats(width);
  double squares = 0, product = 0;
  for (Index i = 0; i < width; ++i) squares += x[i] * x[i], product += x[i] * weight.values[i];
  Exact normed(width), turned(width);
  for (Index i = 0; i < width; ++i) {
    normed[i] = x[i] * weight.values[i] / std::sqrt(squares / width + 0.5);
    const double partner = i < half ? -x[i + half] : x[i - half];
    turned[i] = x[i] * rotation[i % half] + partner * rotation[half + i % half];
  }
  std::vector<float> y(width);
  kernels.normalize(x.data(), {gains, width, 0.5f, 0}, width, y.data());
  expect("norm", y, normed, 1e-5);
  kernels.dot_rows(gains, 1, width, x.data(), 1, y.data(), 1);
  expect("router", y, {product}, 1e-4);
  kernels.rotate(rotation.data(), half, false, (y = x).data());
  expect("rotation", y, turned, 1e-5);
  std::vector<Byte> narrowed(width * 4);
  kernels.narrow(x.data(), width - 1, narrowed.data(), type);
  kernels.widen(narrowed.data(), type, width - 1, y.data());
  expect("narrowing", y, {x.begin(), x.end() - 1}, type == Element::bfloat16 ? 0x1p-8 : 0x1p-11);
}

void check_delta_rule(const Kernels& kernels) {
  constexpr Index tokens = 3, width = 48;
  const auto queries = random_floats(tokens * width), keys = random_floats(tokens * width);
  const auto decays = random_floats(tokens), strengths = random_floats(tokens);
  auto values = random_floats(tokens * width);
  Exact expected(values.size());
  for (Index column = 0; column < width; ++column) {
    Exact state(width);
    for (Index token = 0, first = 0; token < tokens; ++token, first += width) {
      double miss = values[first + column];
      for (Index i = 0; i < width; ++i) miss -= keys[first + i] * (state[i] *= decays[token]);
      for (Index i = 0; i < width; ++i) {
        state[i] += keys[first + i] * strengths[token] * miss;
        expected[first + column] += queries[first + i] * state[i];
      }
    }
  }
  std::vector<float> state(width * width);
  kernels.delta_rule({queries.data(), keys.data(), values.data(), width, decays.data(),
                      strengths.data(), tokens, width, width, state.data()});
  expect("delta rule", values, expected, 1e-5);
}

// Values on a grid, which is the last of the candidates.
void check_rounding(const Processor& processor) {
  Rounding rule{15, true, Element::float16, true, {}};
  for (int index = 0; index < rounding_candidates; ++index)
    rule.fractions[index] = (index + 1.0f) / rounding_candidates;
  std::vector<float> weights, actual;
  for (int column = 0; column < 64; ++column) weights.push_back((column * 7 % 16 - 5) * 0.25f);
  Byte codes[64], scale[2], zero;
  round_weights(processor, rule, input(weights.data()), 1, 64, 64, {codes, scale, &zero});
  float step;
  processor.kernels.widen(scale, Element::float16, 1, &step);
  for (const Byte code : codes) actual.push_back((code - zero) * step);
  expect("rounding", actual, {weights.begin(), weights.end()}, 1e-9);
}

// Part of an M tile, exactly one, several and a part, and more tokens than one call takes.
void check_amx(const Processor& processor) {
  const Format formats[] = {
      {Element::int4, 128, Element::bfloat16, true}, {Element::int4, 32, Element::float32, true},
      {Element::int4, 0, Element::float16, false},   {Element::int6, 128, Element::bfloat16, false},
      {Element::int8, 128, Element::float16, false}, {Element::int8, 32, Element::bfloat16, true},
      {Element::fp4, 32, Element::e8m0, false}};
  for (const Format& format : formats)
    check_linear(processor, format, true, {3, 5, 7, 16, 35, 131});
  check_moe(processor, true);
}

void check_all(const Processor& processor) {
  for (const Element type : {Element::float16, Element::bfloat16, Element::float32}) {
    check_linear(processor, {type, 0, type, false}, false);
    check_linear(processor, {Element::fp8, 128, type, false}, false);
    for (const Element element : {Element::int4, Element::int6, Element::int8}) {
      for (const Index group_size : {32, 128, 0}) {
        for (const int variant : {0, 1, 2, 3}) {
          const bool has_zeros = variant % 2 && element != Element::int6;
          check_linear(processor, {element, group_size, type, has_zeros}, variant >= 2);
        }
      }
    }
    for (const Index tokens : {1, 30}) check_attention(processor, type, tokens);
    check_rows(processor.kernels, type);
  }
  for (const bool int8_activations : {false, true}) {
    check_linear(processor, {Element::fp4, 16, Element::fp8, false, true}, int8_activations);
    check_linear(processor, {Element::fp4, 32, Element::e8m0, false}, int8_activations);
    check_moe(processor, int8_activations);
  }
  check_delta_rule(processor.kernels);
  check_rounding(processor);
}

}  // namespace

int main(int count, char** names) {
  if (count < 2 || std::string(names[1]) != fastest_kernels()) {
    std::printf("the fastest instruction set here is %s\n", fastest_kernels());
    return 1;
  }
  Kernels emulated = kernels_named("portable");
  emulated.gemm = portable::gemm_with_emulated_amx;
  emulated.has_amx = true;
  for (const char* name : std::span(names + 1, names + count)) {
    const bool is_emulated = name == std::string("emulated-amx");
    Scratch scratch;
    ThreadPool::run(3, [&](ThreadPool& pool) {
      const Processor processor{is_emulated ? emulated : kernels_named(name), pool, scratch};
      if (!is_emulated) check_all(processor);
      if (is_emulated || name == std::string("amx")) check_amx(processor);
    });
    std::printf("%s: %d checks, %d failed so far\n", name, checks, failures);
  }
  return failures > 0;
}
