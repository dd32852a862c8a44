// What an instruction set provides, and the choice among those in this build.
#pragma once

#include <string_view>

#include "gemm/layout.h"
#include "types.h"

namespace moefuse {

// How activations are rounded to int8. A block never crosses a group of the weights, so that one
// scale of each kind covers its integer sum.
struct BlockFormat {
  int columns = 0;  // 0 if activations stay float32
  bool is_for_fp4 = false;

  bool operator==(const BlockFormat&) const = default;
};

// A token's int8 activations are a run of blocks: this header, then the block's values. Each pair
// of numbers is for columns 0, 1 and for columns 2, 3, modulo 4, and may wrap around. Its size is
// a multiple of 32, so that no 32 of the values lie across two cache lines.
struct alignas(32) BlockHeader {
  static constexpr int pairs_may_saturate = 1, sixes_may_wrap = 2;

  float scale;         // NaN if the block held a value that is not finite
  float negative_sum;  // of the values, to apply a zero point
  std::int32_t flags;
  // The values' sums times minus the middle 4-bit code. One int32 where sums have 32 bits.
  std::int16_t centring[2];
  // These and `flags` are for simd/few_multiplies.h, and are only set where it is used.
  std::int16_t pairing[2];
  std::int16_t six_centring[2][2];  // -32 times the sums of each 32 columns
};

// An activation that is kept out of its int8 block; see simd/outliers.h.
struct Outlier {
  float value;
  std::int32_t column;
  Outlier* next;  // of the same token, or null
};
constexpr int most_outliers = column_alignment / 2;  // in a run of `column_alignment` values

// Runs of `column_alignment` values, to be turned into blocks and some outliers.
struct Runs {
  static constexpr int most = 16;

  float* values;  // which are spoiled
  int count;
  bool is_hidden;  // an expert's hidden values
  Byte* blocks;
  Index stride;  // from one run's blocks to the next's
  Outlier outliers[most][most_outliers];
  int outlier_counts[most];
};

// Enough tokens to repay dequantizing a tile, and few enough that their rows stay in the L2 cache.
constexpr int tile_tokens = 128;

// AMX leaves to the vector kernel what that does as fast: few tokens, and NVFP4,
// whose blocks of 16 columns would be nearly all epilogue.
constexpr int fewest_amx_tokens = 6, fewest_amx_columns = 32;

// Sets `sums` to a bias plus the products of one tile with several tokens.
struct GemmTile {
  const Layout& layout;
  const Byte* tile;                // in the first stream
  const Byte* next_tile;           // only prefetched, so it may be any address
  const float* bias;               // [tile_rows] or null
  int block_columns;               // that share a scale in integer activations, or 0 for float32
  int tokens;                      // at most `tile_tokens`
  const Byte* const* activations;  // of each token
  const Outlier* const* outliers;  // each token's first, or null
  float (*sums)[tile_rows];        // of each token
};

// What the widths of a decoder's rows and heads are multiples of.
constexpr int width_alignment = 16;

// Root-mean-square normalization of each run of `width` values, times `gain + offset`.
struct Norm {
  Input gain;  // [width], or null for zeros
  Index width;
  float epsilon, offset;
};

// How many keys the two attention kernels take at a time, and how many queries the second does.
constexpr int attention_keys = 64, prompt_keys = 32, prompt_queries = 64;

constexpr Index prompt_scratch_floats(Index width, Index value_width) {
  return (width + value_width + prompt_keys) * (prompt_queries + prompt_keys);
}

// The keys and values of one head, in `length` slots of a cache.
struct CachedHead {
  const Byte *keys, *values;
  Index key_slot_bytes, value_slot_bytes;
  Element type;
  const Index* slots;
  Index length, width, value_width;
};

// Of some scores: the largest, and the sum of the exponentials of their distances below it.
struct PartialSoftmax {
  float largest, total;
};

struct PromptQueries {
  int count;
  const float* inputs[prompt_queries] = {};
  float* outputs[prompt_queries] = {};
  float* log_totals[prompt_queries] = {};
  std::int32_t begins[prompt_queries] = {},
               ends[prompt_queries] = {};  // of the slots each one sees
};

// Some tokens of one value head. Their outputs take the place of their values.
struct DeltaRule {
  const float *queries, *keys;
  float* values;
  Index stride;  // of all three, from token to token
  const float *decays, *strengths;
  Index tokens, key_width, value_width;
  float* state;  // key_width * value_width floats, in the kernel's own order
};

constexpr int rounding_candidates = 32;

struct Rounding {
  float top_code;
  bool has_zeros;
  Element scale_type;                    // one of 16 bits
  bool searches;                         // or else takes the first candidate
  float fractions[rounding_candidates];  // of the step that would just span a group
  float emphasis = 0;                    // on the errors of large weights
};

struct RoundedGroup {
  bool is_finite;
  std::uint16_t scale;
  Byte zero;
};

constexpr int read_streams = 4;

struct Kernels {
  void (*widen)(const Byte* source, Element type, Index count, float* target);
  void (*narrow)(const float* source, Index count, Byte* target, Element type);
  void (*quantize)(BlockFormat format, Runs& runs);
  // In place on `gate`. `up` may be null, and `count` is a multiple of `width_alignment`.
  void (*activate)(const Activation& activation, float* gate, const float* up, Index count);
  void (*gemm)(const GemmTile& product);

  void (*normalize)(const float* x, const Norm& norm, Index count, float* out);  // `out` may be `x`
  void (*gate)(const float* logits, Index width, float* target);  // multiplies by their sigmoids
  void (*add_scaled)(const float* source, float factor, Index width, float* target);
  // Turns columns i and i + pairs, or 2i and 2i + 1. `angles` has the cosines and then the sines.
  void (*rotate)(const float* angles, Index pairs, bool is_interleaved, float* head);
  // out[token * out_stride + row] is the product of those rows of `x` and `rows`.
  void (*dot_rows)(Input rows, Index count, Index width, const float* x, Index tokens, float* out,
                   Index out_stride);
  // For each of `group` queries, its sum of values, not yet divided by its softmax's total.
  // `next` is only prefetched.
  void (*attend_token)(const CachedHead& head, const CachedHead& next, const float* queries,
                       Index group, float* sums, PartialSoftmax* softmaxes);
  void (*attend_prompt)(const CachedHead& head, const PromptQueries& queries, float* scratch);
  // The sum over `taps` rows of each row times its filter.
  void (*convolve)(const float* rows, const float* filters, Index taps, Index width, float* out);
  void (*delta_rule)(const DeltaRule& rule);

  RoundedGroup (*round_group)(const Rounding& rule, const float* values, Index count, Byte* codes);

  // Of `read_streams` runs of whole cache lines, read side by side. It wraps around.
  std::uint32_t (*sum_words)(const Byte* data, Index stream_bytes);

  // If so, `gemm` needs evenly spaced rows of int8 activations from `fewest_amx_tokens` on.
  bool has_amx = false;
};

// Throws std::invalid_argument, with the reason, if this CPU or build cannot run them.
const Kernels& kernels_named(std::string_view name);
const char* fastest_kernels();
// Whether this CPU and build have AMX, but the operating system does not let this process use it.
bool is_amx_withheld();

}  // namespace moefuse
