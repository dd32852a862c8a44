#include "python/layers.h"

namespace moefuse {
namespace {

constexpr Index largest_size = 1 << 20;  // so that no product of three overflows

// A tuple's items in turn. Braces, unlike a call's parentheses, take them in order.
class Fields {
 public:
  Fields(nb::handle value, std::size_t count, const char* form)
      : items_(fields_of(value, count, form)), form_(form) {}

  nb::handle next() { return items_[position_++]; }

  template <class Value>
  Value take() {
    Value value;
    require(nb::try_cast(next(), value), form_);
    return value;
  }

  Index size(Index least = 1) {
    const Index value = take<Index>();
    require(least <= value && value <= largest_size, form_);
    return value;
  }

  Index width() {
    const Index value = size();
    require(value % width_alignment == 0, "the widths of heads must be multiples of 16");
    return value;
  }

 private:
  const nb::tuple items_;
  const char* form_;
  std::size_t position_ = 0;
};

Input row_from(const char* name, nb::handle value, Index width) {
  return Tensor(name, value).input(1, width);
}

Input row_or_none(const char* name, nb::handle value, Index width) {
  return value.is_none() ? Input{} : row_from(name, value, width);
}

template <class Read, class... Arguments>
auto unless_none(Read read, nb::handle value, Arguments... arguments) {
  return value.is_none() ? std::nullopt : std::optional(read(value, arguments...));
}

Matrix shaped(nb::handle value, Index rows, Index columns) {
  const Matrix matrix = dense_from(value);
  require(matrix.layout.rows == rows && matrix.layout.columns == columns,
          "a matrix does not fit the decoder's widths");
  return matrix;
}

Matrix with_columns(nb::handle value, Index columns) {
  const Matrix matrix = shaped(value, dense_from(value).layout.rows, columns);
  require(matrix.layout.rows % width_alignment == 0, "inner widths must be multiples of 16");
  return matrix;
}

// Of each head, or of them all as one.
Norm head_norm_from(nb::handle value, Index heads, Index width) {
  const nb::handle gain = fields_of(value, 3, "a norm must be (gain, epsilon, offset)")[0];
  return norm_from(value,
                   !gain.is_none() && Tensor("gain", gain).size() > width ? heads * width : width);
}

// `rotated` is the most columns that its rotary embedding may cover.
Cached cached_from(nb::handle value, Heads heads, Index rotated, Decoder& decoder) {
  Fields fields(value, 5, "a rule must be (scale, window, frequencies, rotary_scale, interleaved)");
  Cached cached{heads, fields.take<float>(), fields.size(0), 0};
  const Tensor frequencies("frequencies", fields.next());
  const Index pairs = frequencies.size();
  require(2 * pairs <= rotated, "the rotary embedding is wider than a head");
  const Rotary rotary{frequencies.input(1, pairs), pairs, fields.take<float>(),
                      fields.take<bool>()};
  cached.rotary = std::ranges::find(decoder.rotaries, rotary) - decoder.rotaries.begin();
  if (cached.rotary == std::ssize(decoder.rotaries)) decoder.rotaries.push_back(rotary);
  return cached;
}

GroupedQuery grouped_query_from(nb::handle value, Decoder& decoder, bool batch_invariant) {
  Fields fields(value, 13, "grouped-query attention has other fields");
  const Index heads = fields.size(), kv_heads = fields.size(), width = fields.width();
  require(heads % kv_heads == 0, "the KV heads must divide the query heads evenly");
  const bool is_gated = fields.take<bool>();
  const Index hidden = decoder.hidden;
  return {
      cached_from(fields.next(), {heads, kv_heads, width, width, batch_invariant}, width, decoder),
      shaped(fields.next(), heads * width * (1 + is_gated), hidden),
      shaped(fields.next(), kv_heads * width, hidden),
      unless_none(shaped, fields.next(), kv_heads * width, hidden),
      shaped(fields.next(), hidden, heads * width),
      unless_none(head_norm_from, fields.next(), heads, width),
      unless_none(head_norm_from, fields.next(), kv_heads, width),
      unless_none(head_norm_from, fields.next(), kv_heads, width),
      row_or_none("sinks", fields.next(), heads),
      is_gated};
}

Matrix stack_from(nb::handle value, Index count, Index rows, Index columns) {
  const Matrix stack = matrix_from(value);
  require(stack.experts == count && stack.layout.parts == 1 && stack.layout.rows == rows &&
              stack.layout.columns == columns,
          "there must be a matrix for each head");
  return stack;
}

Latent latent_from(nb::handle value, Decoder& decoder, bool batch_invariant) {
  Fields fields(value, 15, "latent attention has other fields");
  const Index heads = fields.size(), rank = fields.width(), rope = fields.width();
  const Index plain = fields.width(), wide = fields.width(), hidden = decoder.hidden;
  const Cached cached =
      cached_from(fields.next(), {heads, 1, rank + rope, rank, batch_invariant}, rope, decoder);
  const auto down = unless_none(with_columns, fields.next(), hidden);
  const Index narrow = down ? down->layout.rows : hidden;
  const auto norm = unless_none(norm_from, fields.next(), narrow);
  require(down || !norm, "a norm of the queries needs their first projection");
  return {cached,
          down,
          norm,
          shaped(fields.next(), heads * (plain + rope), narrow),
          shaped(fields.next(), rank + rope, hidden),
          norm_from(fields.next(), rank),
          shaped(fields.next(), heads * (plain + wide), rank),
          stack_from(fields.next(), heads, rank, plain),
          stack_from(fields.next(), heads, wide, rank),
          shaped(fields.next(), hidden, heads * wide)};
}

DeltaNet delta_net_from(nb::handle value, Index hidden) {
  Fields fields(value, 11, "a delta net has other fields");
  const Index key_heads = fields.size(), value_heads = fields.size();
  const Index key_width = fields.width(), value_width = fields.width(), taps = fields.size();
  require(value_heads % key_heads == 0, "the key heads must divide the value heads evenly");
  const Index wide = value_heads * value_width, channels = 2 * key_heads * key_width + wide;
  const nb::handle given = fields.next();
  const bool by_head = nb::isinstance<nb::tuple>(given) && nb::borrow<nb::tuple>(given).size() == 2;
  const auto heights = by_head ? std::vector{channels + wide, 2 * value_heads}
                               : std::vector{channels, wide, value_heads, value_heads};
  Fields matrices(given, heights.size(), "a delta net has two or four input projections");
  std::vector<Matrix> inputs;
  for (const Index rows : heights) inputs.push_back(shaped(matrices.next(), rows, hidden));
  return {key_heads,
          value_heads,
          key_width,
          value_width,
          taps,
          inputs,
          Tensor("convolution", fields.next()).input(channels, taps),
          row_from("log_rates", fields.next(), value_heads),
          row_from("step_bias", fields.next(), value_heads),
          norm_from(fields.next(), value_width),
          shaped(fields.next(), hidden, wide)};
}

Attention attention_from(nb::handle value, Decoder& decoder, bool batch_invariant) {
  constexpr const char* form = "attention must be (kind, fields), with a kind of 0, 1 or 2";
  Fields pair(value, 2, form);
  const Index kind = pair.size(0);
  if (kind == 0) return grouped_query_from(pair.next(), decoder, batch_invariant);
  if (kind == 1) return latent_from(pair.next(), decoder, batch_invariant);
  require(kind == 2, form);
  return delta_net_from(pair.next(), decoder.hidden);
}

Branch branch_from(nb::handle value, Index experts, Index hidden) {
  Fields fields(value, 5, "a branch has other fields");
  return {norm_from(fields.next(), hidden), fields.take<float>(),
          row_from("expert_scales", fields.next(), experts), norm_from(fields.next(), hidden),
          norm_from(fields.next(), hidden)};
}

Sparse sparse_from(nb::handle value, Index hidden) {
  constexpr const char* form =
      "experts must be (bank, routing, selection_bias, router, bias, branch)";
  Fields fields(value, 6, form);
  const Bank bank = bank_from(fields.next());
  require(bank.down.layout.rows == hidden, "the experts do not fit the decoder's width");
  const Routing& rule = instance<Routing>(fields.next(), form);
  const Router router = router_from(rule, routed_experts(bank), fields.next());
  return {Tensor("router", fields.next()).input(router.experts, hidden),
          row_or_none("router_bias", fields.next(), router.experts), router, bank,
          unless_none(branch_from, fields.next(), router.experts, hidden)};
}

Dense dense_block_from(nb::handle value, Index hidden) {
  constexpr const char* form = "an MLP must be (activation, gate, up, down, output_gate, norm)";
  Fields fields(value, 6, form);
  const Activation activation = instance<Activation>(fields.next(), form);
  const Matrix gate = with_columns(fields.next(), hidden);
  return {activation,
          gate,
          shaped(fields.next(), gate.layout.rows, hidden),
          shaped(fields.next(), hidden, gate.layout.rows),
          row_or_none("output_gate", fields.next(), hidden),
          unless_none(norm_from, fields.next(), hidden)};
}

}  // namespace

Norm norm_from(nb::handle value, Index width) {
  Fields fields(value, 3, "a norm must be (gain, epsilon, offset)");
  Norm norm{row_or_none("gain", fields.next(), width), width, fields.take<float>(),
            fields.take<float>()};
  if (!norm.gain.data) norm.offset = 1;
  return norm;
}

DecoderLayer layer_from(nb::handle value, Decoder& decoder, bool batch_invariant) {
  Fields fields(value, 8, "a decoder layer must have eight fields");
  const Index hidden = decoder.hidden;
  return {norm_from(fields.next(), hidden),
          attention_from(fields.next(), decoder, batch_invariant),
          norm_from(fields.next(), hidden),
          unless_none(sparse_from, fields.next(), hidden),
          unless_none(dense_block_from, fields.next(), hidden),
          unless_none(norm_from, fields.next(), hidden),
          unless_none(norm_from, fields.next(), hidden),
          row_or_none("output_scale", fields.next(), 1)};
}

}  // namespace moefuse
