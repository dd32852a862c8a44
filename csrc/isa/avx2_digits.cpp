// A few tokens times FP4 weights, in integers. With AVX2, turning each code into a float takes
// longer than reading it from memory.
//
// Each run of activations is rounded to 21 bits below the power of two above its largest, and
// written as three digits. A group's sum is then exact. A run with an outlier stays as floats,
// since the outlier's weight may be zero, and then its neighbours are all that counts.
#include "isa/avx2.h"
#include "simd/small_floats.h"

namespace moefuse::avx2 {
namespace {

// A code counts as 12 plus twice its value, so at most 24. Sixteen products of that with signed
// digits of this base fit 16 bits, and so does the base's square.
constexpr int code_offset = 12, digit_base = 170, digit_count = 3, fixed_point_bits = 21;
constexpr int panel_vectors = panel_rows / lanes;

struct Run {
  float scale;
  std::uint32_t starts[4];  // of each group's sum: these take the codes' offset off again
  Byte digits[digit_count][column_alignment];  // the lowest first
};

// In a run's place, and marked by a scale of zero.
struct FloatRun {
  float scale, values[column_alignment];
};
constexpr Index run_size = sizeof(FloatRun);

MOEFUSE_INLINE bool holds_floats(const Byte* run) { return load<std::int32_t>(run) == 0; }

// Whether over a quarter of the values, zeros aside, would keep fewer bits than a float16 has.
MOEFUSE_INLINE bool has_outlier(const float* values, float factor) {
  int present = 0, coarse = 0;
  for (int column = 0; column < column_alignment; ++column) {
    const float size = __builtin_fabsf(values[column]);
    present += size > 0;
    coarse += (size > 0) & (size * factor < 1024);
  }
  return 4 * coarse > present;
}

void write(const float* __restrict values, int group_columns, Byte* __restrict target) {
  const std::int32_t largest_bits = largest_magnitude<column_alignment>(values);
  const int exponent = larger((largest_bits >> 23) + 1 - fixed_point_bits, 1);
  const float factor = as<float>((2 * 127 - exponent) << 23);
  const bool is_finite = largest_bits < 0x7F800000;
  if (!is_finite || has_outlier(values, factor)) {
    store(target, 0.0f);
    __builtin_memcpy(target + offsetof(FloatRun, values), values, sizeof(FloatRun::values));
    return;
  }

  std::uint32_t wholes[column_alignment], digits[digit_count][column_alignment];
  for (int column = 0; column < column_alignment; column += lanes) {
    Floats shifted = load<Floats>(values + column) * factor + rounding_shift;
    store(wholes + column, as<Words>(shifted) - as<std::uint32_t>(rounding_shift));
    unrolled<digit_count - 1>([&](int digit) {
      const Floats rest = shifted - rounding_shift;
      shifted = multiply_add(rest, splat(1.0f / digit_base), splat(rounding_shift));
      const Floats remainder =
          multiply_add(rounding_shift - shifted, splat(float{digit_base}), rest);
      store(digits[digit] + column, remainder + rounding_shift);
    });
    store(digits[digit_count - 1] + column, shifted);
  }

  Run run{as<float>(exponent << 23), {}, {}};
  for (int digit = 0; digit < digit_count; ++digit) {
    for (int column = 0; column < column_alignment; ++column) {
      run.digits[digit][column] = static_cast<Byte>(digits[digit][column]);
    }
  }
  for (int first = 0; first < column_alignment; first += step_columns) {
    std::uint32_t sum = 0;
    for (int column = first; column < first + step_columns; ++column) sum += wholes[column];
    run.starts[first / group_columns] -= code_offset * sum;
  }
  store(target, run);
}

MOEFUSE_INLINE Words offset_values(Words codes) {
  constexpr long long positive = 0x181412100F0E0D0C, negative = 0x00040608090A0B0C;
  const __m256i table = _mm256_set_epi64x(negative, positive, negative, positive);
  return as<Words>(_mm256_shuffle_epi8(table, as<__m256i>(codes & 0x0F0F0F0F)));
}

// Twice the products of one group of a panel with each token, in the units of its run.
template <int columns, int tokens>
MOEFUSE_INLINE void multiply_group(const Byte* codes, const Byte* const (&runs)[tokens], int group,
                                   Ints (&totals)[tokens][panel_vectors]) {
  Ints sums[tokens][digit_count][panel_vectors];
  unrolled<columns / 4>([&](int quad) {
    Words weights[panel_vectors];
    unrolled<panel_vectors>([&](int v) {
      const auto words = load<Words>(codes + (quad / 2 * panel_rows + v * lanes) * 4);
      weights[v] = offset_values(words >> quad % 2 * 4);
    });
    unrolled<tokens * digit_count>([&](int turn) {
      const int t = turn / digit_count, digit = turn % digit_count;
      const Ints x = splat_word(runs[t] + offsetof(Run, digits) + digit * column_alignment +
                                group * columns + 4 * quad);
      unrolled<panel_vectors>([&](int v) {
        Ints& sum = sums[t][digit][v];
        sum = quad ? dot_bytes(sum, weights[v], x) : byte_products(weights[v], x);
      });
    });
  });
  unrolled<tokens * panel_vectors>([&](int turn) {
    const int t = turn / panel_vectors, v = turn % panel_vectors;
    constexpr int places[] = {1, digit_base, digit_base * digit_base};
    totals[t][v] = splat_word(runs[t] + offsetof(Run, starts) + 4 * group);
    unrolled<digit_count>([&](int digit) {
      totals[t][v] = dot_shorts(totals[t][v], sums[t][digit][v], splat(0x00010001 * places[digit]));
    });
  });
}

template <Element scale_type>
struct Panel {
  using Dequantizer = Fp4Dequantizer<scale_type>;
  static constexpr int columns = scale_type == Element::fp8 ? 16 : 32;
  static constexpr int groups = column_alignment / columns;
  static constexpr int group_bytes = panel_rows * (1 + columns / 2);

  // Adds one run of columns to `sums`, and prefetches the one that is `lead` bytes on.
  template <int tokens>
  MOEFUSE_INLINE static void add_run(const Byte* bytes, Index lead,
                                     const Byte* const (&runs)[tokens], float* sums) {
    // An E8M0 scale may be so large that the run's must come first, and cannot wait for the end.
    constexpr bool scales_early = scale_type == Element::e8m0;
    const auto run_scale = [&](int t) {
      return splat(load<float>(runs[t] + offsetof(Run, scale)));
    };
    Floats scaled[tokens][panel_vectors] = {};
#pragma GCC unroll 1
    for (int group = 0; group < groups; ++group, bytes += group_bytes) {
      unrolled<divide_up(group_bytes, cache_line)>(
          [&](int line) { prefetch(bytes + lead + line * cache_line); });
      Ints totals[tokens][panel_vectors];
      multiply_group<columns>(bytes + panel_rows, runs, group, totals);
      Floats scales[panel_vectors];
      Dequantizer::panel_scales(bytes, scales);
      unrolled<tokens * panel_vectors>([&](int turn) {
        const int t = turn / panel_vectors, v = turn % panel_vectors;
        Floats total = to_floats(totals[t][v]);
        if (scales_early) total *= run_scale(t);
        scaled[t][v] = multiply_add(total, scales[v], scaled[t][v]);
      });
    }
    unrolled<tokens * panel_vectors>([&](int turn) {
      const int t = turn / panel_vectors, v = turn % panel_vectors;
      float* place = sums + t * tile_rows + v * lanes;
      const auto before = load<Floats>(place);
      store(place, scales_early ? before + scaled[t][v]
                                : multiply_add(scaled[t][v], run_scale(t), before));
    });
  }

  // The same for one token, whose run may hold floats.
  [[gnu::noinline, gnu::flatten]] static void add_any_run(const Byte* bytes, const Byte* run,
                                                          float* sums) {
    if (!holds_floats(run)) return add_run<1>(bytes, 0, {run}, sums);
    const Byte* values = run + offsetof(FloatRun, values);
    for (int group = 0; group < groups; ++group, bytes += group_bytes) {
      Floats totals[panel_vectors] = {}, scales[panel_vectors];
      unrolled<columns>([&](int column) {
        const Floats x = splat(load<float>(values + (group * columns + column) * sizeof(float)));
        unrolled<panel_vectors>([&](int v) {
          const Floats weights =
              Dequantizer::column(bytes + panel_rows, v * lanes, column, Floats{});
          totals[v] = multiply_add(weights * (1.0f / (1 << e2m1_excess)), x, totals[v]);
        });
      });
      Dequantizer::panel_scales(bytes, scales);
      unrolled<panel_vectors>([&](int v) {
        store(sums + v * lanes, multiply_add(totals[v], scales[v], load<Floats>(sums + v * lanes)));
      });
    }
  }
};

template <Element scale_type, int tokens>
[[gnu::noinline, gnu::flatten]] void multiply_tile(const GemmTile& product, int first) {
  static_assert(tokens <= 2);
  constexpr int run_bytes = Panel<scale_type>::groups * Panel<scale_type>::group_bytes;
  const Index stream_bytes = product.layout.stream_bytes;
  const Byte* const end = product.tile + product.layout.panel_bytes;
  const Byte* const next_tile = first + tokens < product.tokens ? product.tile : product.next_tile;
  float* const sums = reinterpret_cast<float*>(product.sums + first);
  const Byte* runs[tokens];
  unrolled<tokens>([&](int t) { runs[t] = product.activations[first + t]; });
  unrolled<tokens * tile_rows / lanes>([&](int v) { store(sums + v * lanes, Floats{}); });
  for (const Byte* at = product.tile; at < end; at += run_bytes) {
    const Index lead = at + run_bytes < end ? run_bytes : next_tile - at;
    if (holds_floats(runs[0]) || holds_floats(runs[tokens - 1])) [[unlikely]] {
      for (int turn = 0; turn < tokens * tile_panels; ++turn) {
        const Byte* run = turn < tile_panels ? runs[0] : runs[tokens - 1];
        Panel<scale_type>::add_any_run(at + turn % tile_panels * stream_bytes, run,
                                       sums + turn * panel_rows);
      }
    } else {
#pragma GCC unroll 1
      for (int panel = 0; panel < tile_panels; ++panel) {
        Panel<scale_type>::add_run(at + panel * stream_bytes, lead, runs,
                                   sums + panel * panel_rows);
      }
    }
    unrolled<tokens>([&](int t) { runs[t] += run_size; });
  }
}

template <Element scale_type>
void multiply_with(const GemmTile& product) {
  int first = 0;
  for (; first + 2 <= product.tokens; first += 2) multiply_tile<scale_type, 2>(product, first);
  if (first < product.tokens) multiply_tile<scale_type, 1>(product, first);
  finish_sums(product, Fp4Dequantizer<scale_type>::scale_unit / 2);
}

void gemm(const GemmTile& product) {
  if (product.layout.format.scale_type == Element::fp8) return multiply_with<Element::fp8>(product);
  multiply_with<Element::e8m0>(product);
}

}  // namespace

// Beyond 8 tokens, making floats of the codes once is the cheaper way (Zen 2).
constexpr DigitKernels fp4_digits{8, run_size, write, gemm};

}  // namespace moefuse::avx2
