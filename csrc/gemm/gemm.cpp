#include "gemm/gemm.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "gemm/operand.h"

namespace moefuse {
namespace {

// Up to here memory sets the speed, and a result for each slot fits in the L2 cache.
constexpr Index few_slots = 128;
// The least of a row that is handed to another thread: about a microsecond of work.
constexpr Index fewest_shared_runs = 16;
// A long prompt runs in chunks that keep within both of these.
constexpr Index chunk_tokens = 1024;
constexpr Index chunk_bytes = Index{32} << 20;

using TileRow = float[tile_rows];

Index longest_chunk(Index bytes_per_token) {
  return std::clamp<Index>(chunk_bytes / bytes_per_token, 1, chunk_tokens);
}

struct Tile {
  const Matrix& matrix;
  Index expert, index, part = 0;

  const Byte* data() const {
    const Layout& layout = matrix.layout;
    return matrix.data + expert * layout.expert_bytes +
           (index * layout.parts + part) * layout.tile_step;
  }
  const Byte* end() const { return data() + matrix.layout.tile_step; }
  Index first_row() const { return index * tile_rows; }
  Index rows() const { return std::min<Index>(matrix.layout.rows - first_row(), tile_rows); }
};

// Sets `sums` to the tile's bias plus its products with the rows `row_of(position)` of `x`,
// which are read from `copy` if there is one.
template <class RowOf>
void multiply(const Kernels& kernels, const Tile& tile, const Byte* next_tile, const Operand& x,
              Range batch, const RowOf& row_of, TileRow* sums, const Byte* copy = nullptr) {
  const Matrix& matrix = tile.matrix;
  const Layout& layout = matrix.layout;
  TileRow bias;
  if (matrix.bias.data) {
    std::ranges::fill(bias, 0);
    const Index first = (tile.expert * layout.parts + tile.part) * layout.rows + tile.first_row();
    kernels.widen((matrix.bias + first).data, matrix.bias.type, tile.rows(), bias);
  }
  const Byte* activations[tile_tokens];
  const Outlier* outliers[tile_tokens];
  const int tokens = static_cast<int>(batch.size());
  for (int token = 0; token < tokens; ++token) {
    const Index row = row_of(batch.begin + token);
    activations[token] = copy ? copy + token * x.stride() : x.row(row);
    outliers[token] = x.outliers(row);
  }
  kernels.gemm({layout, tile.data(), next_tile, matrix.bias.data ? bias : nullptr, x.format.columns,
                tokens, activations, outliers, sums});
}

void write(const Kernels& kernels, const Tile& tile, Range tokens, const TileRow* sums,
           Output out) {
  const Index width = tile.matrix.layout.rows;
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    const Output target = out + (token * width + tile.first_row());
    // The processor sees no stream in rows so far apart, and its stores would miss one at a time.
    if (constexpr Index lead = 8; token + lead < tokens.end) {
      const Output ahead = target + lead * width;
      for (Byte* line = ahead.data; line < (ahead + tile.rows()).data; line += cache_line) {
        __builtin_prefetch(line, 1);
      }
    }
    kernels.narrow(sums[token - tokens.begin], tile.rows(), target.data, target.type);
  }
}

// A chunk's valid choices, sorted by expert and then by token.
struct Schedule {
  struct Slot {
    Index token, expert;
    float weight;
  };
  struct Run {
    Index expert;
    Range slots;
  };

  Schedule(const Kernels& kernels, Index experts, const Indices& map, const Choices& choices,
           Range chunk) {
    const Index first = chunk.begin * choices.top_k, count = chunk.size() * choices.top_k;
    std::vector<float> weights(count, 1);
    if (choices.weights.data) {
      kernels.widen((choices.weights + first).data, choices.weights.type, count, weights.data());
    }

    std::vector<Index> chosen(count), next_slot(experts + 1);
    for (Index choice = 0; choice < count; ++choice) {
      chosen[choice] = position_of(experts, map, choices.ids[first + choice]);
      if (chosen[choice] >= 0) ++next_slot[chosen[choice] + 1];
    }
    std::partial_sum(next_slot.begin(), next_slot.end(), next_slot.begin());
    runs.reserve(std::min(count, experts));
    for (Index expert = 0; expert < experts; ++expert) {
      const Range range{next_slot[expert], next_slot[expert + 1]};
      if (range.size()) runs.push_back({expert, range});
    }
    slots.resize(next_slot.back());
    for (Index choice = 0; choice < count; ++choice) {
      if (chosen[choice] < 0) continue;
      slots[next_slot[chosen[choice]]++] = {choice / choices.top_k, chosen[choice],
                                            weights[choice]};
    }
  }

  // Negative if the id names no expert of the bank.
  static Index position_of(Index experts, const Indices& map, Index id) {
    if (map.data) id = 0 <= id && id < map.size ? map[id] : -1;
    return id < experts ? id : -1;
  }

  Range slots_of(const Run& run, Range tokens) const {
    const auto first_from = [&](Index token) {
      const auto earlier = [&](const Slot& slot) { return slot.token < token; };
      const Slot* all = slots.data();
      return std::partition_point(all + run.slots.begin, all + run.slots.end, earlier) - all;
    };
    return {first_from(tokens.begin), first_from(tokens.end)};
  }

  std::vector<Slot> slots;
  std::vector<Run> runs;  // one for each expert in use
};

// A row for each slot, with its token's columns in the order of its expert.
Operand slot_inputs(const Processor& processor, const Matrix& matrix, const Schedule& schedule,
                    Input x) {
  Operand rows(processor, matrix, std::ssize(schedule.slots));
  processor.pool.for_each_token(std::ssize(schedule.slots), [&](Index row) {
    const Schedule::Slot& slot = schedule.slots[row];
    rows.fill(row, x, slot.token, matrix.order_of(slot.expert));
  });
  rows.finish();
  return rows;
}

Operand token_inputs(const Processor& processor, const Matrix& matrix, Input x, Index tokens) {
  Operand rows(processor, matrix, tokens);
  processor.pool.for_each_part(
      tokens, rows.runs(), fewest_shared_runs,
      [&](Index token, Range part) { rows.fill(token, x, token, nullptr, part); });
  rows.finish();
  return rows;
}

// AMX reads evenly spaced rows, so each worker keeps a copy of those of the expert that it is on.
class ExpertRows {
 public:
  ExpertRows(const Processor& processor, const Schedule& schedule, const Operand& x, bool by_slot)
      : schedule_(schedule), x_(x) {
    if (!processor.kernels.has_amx || !x.format.columns || by_slot) return;
    for (const Schedule::Run& run : schedule.runs) longest_ = std::max(longest_, run.slots.size());
    if (longest_ < fewest_amx_tokens) return;
    held_.resize(processor.pool.size());
    copies_ = processor.scratch.take<Byte>(processor.pool.size() * longest_ * x.stride());
  }

  // From one of the run's slots on, or null if the kernel needs no copy.
  const Byte* from(const Schedule::Run& run, Index slot, int worker) {
    if (!copies_ || run.slots.size() < fewest_amx_tokens) return nullptr;
    const auto place = [&](Index each) {
      return &copies_[(worker * longest_ + each - run.slots.begin) * x_.stride()];
    };
    if (held_[worker] != &run) {
      held_[worker] = &run;
      for (Index each = run.slots.begin; each < run.slots.end; ++each) {
        std::memcpy(place(each), x_.row(schedule_.slots[each].token), x_.stride());
      }
    }
    return place(slot);
  }

 private:
  const Schedule& schedule_;
  const Operand& x_;
  Index longest_ = 0;
  std::vector<const Schedule::Run*> held_;
  Scratch::Buffer<Byte> copies_;
};

// Sets each slot's row of `hidden`. A task is one tile of one expert.
void project_up(const Processor& processor, const Bank& bank, const Schedule& schedule,
                const Operand& x, Operand& hidden) {
  const Kernels& kernels = processor.kernels;
  const Index tiles = bank.gate_up.layout.tiles, parts = bank.gate_up.layout.parts;
  const bool by_slot = bank.gate_up.order;
  const auto row_of = [&](Index slot) { return by_slot ? slot : schedule.slots[slot].token; };
  const Index tasks = std::ssize(schedule.runs) * tiles;
  ExpertRows copies(processor, schedule, x, by_slot);
  processor.pool.for_each(tasks, [&](Index task, int worker) {
    const Schedule::Run& run = schedule.runs[task / tiles];
    const Index following = std::min(task + 1, tasks - 1);
    const Tile next{bank.gate_up, schedule.runs[following / tiles].expert, following % tiles};
    for_each_chunk(run.slots, tile_tokens, [&](Range batch) {
      alignas(64) TileRow sums[2][tile_tokens];
      for (Index part = 0; part < parts; ++part) {
        const Tile tile{bank.gate_up, run.expert, task % tiles, part};
        const Byte* next_tile = part + 1 < parts ? tile.end() : next.data();
        multiply(kernels, tile, next_tile, x, batch, row_of, sums[part],
                 copies.from(run, batch.begin, worker));
      }
      kernels.activate(bank.activation, *sums[0], parts == 2 ? *sums[1] : nullptr,
                       batch.size() * tile_rows);
      hidden.set_hidden(batch, task % tiles, sums[0]);
    });
  });
  hidden.finish();
}

// A task is one tile of one expert, so each thread reads long streams. The slots' results wait in
// a buffer, to be summed in the same order as below.
void project_down_by_expert(const Processor& processor, const Matrix& down,
                            const Schedule& schedule, const Operand& hidden, Index tokens,
                            Output out) {
  const Kernels& kernels = processor.kernels;
  const Index tiles = down.layout.tiles, slots = std::ssize(schedule.slots);
  const Index tasks = std::ssize(schedule.runs) * tiles;
  const auto results = processor.scratch.take<TileRow>(tiles * slots);
  processor.pool.for_each(tasks, [&](Index task, int) {
    const Schedule::Run& run = schedule.runs[task / tiles];
    const Index following = std::min(task + 1, tasks - 1);
    const Tile tile{down, run.expert, task % tiles};
    const Tile next{down, schedule.runs[following / tiles].expert, following % tiles};
    for_each_chunk(run.slots, tile_tokens, [&](Range batch) {
      multiply(kernels, tile, next.data(), hidden, batch, std::identity{},
               &results[tile.index * slots + batch.begin]);
    });
  });
  processor.pool.for_each_part(tokens, tiles, fewest_shared_runs, [&](Index token, Range part) {
    Index own[few_slots], count = 0;
    for (Index slot = 0; slot < slots; ++slot) {
      if (schedule.slots[slot].token == token) own[count++] = slot;
    }
    for (Index index = part.begin; index < part.end; ++index) {
      alignas(64) TileRow total = {};
      for (const Index slot : std::span(own, count)) {
        kernels.add_scaled(results[index * slots + slot], schedule.slots[slot].weight, tile_rows,
                           total);
      }
      write(kernels, {down, 0, index}, {token, token + 1}, &total, out);
    }
  });
}

// A task owns some tiles of the output for a span of tokens and visits every expert in turn, so
// sums have a fixed order without atomics or a buffer for each slot.
void project_down_by_tile(const Processor& processor, const Matrix& down, const Schedule& schedule,
                          const Operand& hidden, Index tokens, Output out) {
  const Index tiles = down.layout.tiles, runs = std::ssize(schedule.runs);
  const Index wanted_tasks = 4 * processor.pool.size();
  // Each band of tiles reads the hidden values again, which are too many for the L2 cache.
  const Index bands = std::min(std::max(divide_up(tiles, 4), wanted_tasks), tiles);
  // Each span reads the weights again, so tokens are split only while threads are short of tasks.
  const Index spans = std::min(divide_up(wanted_tasks, tiles), divide_up(tokens, 64));
  const Index most_totals = divide_up(tiles, bands) * divide_up(tokens, spans);
  const auto scratch = processor.scratch.take<TileRow>(processor.pool.size() * most_totals);
  processor.pool.for_each(bands * spans, [&](Index task, int worker) {
    const Range band = Range{0, tiles}.chunk(task / spans, bands);
    const Range span = Range{0, tokens}.chunk(task % spans, spans);
    const auto totals = [&](Index index) {
      return &scratch[worker * most_totals + (index - band.begin) * span.size()];
    };
    std::memset(totals(band.begin), 0, band.size() * span.size() * sizeof(TileRow));
    for (Index turn = 0; turn < runs; ++turn) {
      const Schedule::Run& run = schedule.runs[turn];
      const Tile following{down, schedule.runs[(turn + 1) % runs].expert,
                           turn + 1 < runs ? band.begin : band.end};
      for_each_chunk(schedule.slots_of(run, span), tile_tokens, [&](Range batch) {
        for (Index index = band.begin; index < band.end; ++index) {
          const Tile tile{down, run.expert, index};
          const Byte* next = index + 1 < band.end ? tile.end() : following.data();
          alignas(64) TileRow sums[tile_tokens];
          multiply(processor.kernels, tile, next, hidden, batch, std::identity{}, sums);
          for (Index position = 0; position < batch.size(); ++position) {
            const auto [token, expert, weight] = schedule.slots[batch.begin + position];
            processor.kernels.add_scaled(sums[position], weight, tile_rows,
                                         totals(index)[token - span.begin]);
          }
        }
      });
    }
    for (Index index = band.begin; index < band.end; ++index) {
      write(processor.kernels, {down, 0, index}, span, totals(index), out);
    }
  });
}

void project_down(const Processor& processor, const Matrix& down, const Schedule& schedule,
                  const Operand& hidden, Index tokens, Output out) {
  const bool is_few = std::ssize(schedule.slots) <= few_slots;
  (is_few ? project_down_by_expert : project_down_by_tile)(processor, down, schedule, hidden,
                                                           tokens, out);
}

}  // namespace

void project(const Processor& processor, std::initializer_list<Projection> projections, Input x,
             Index tokens) {
  constexpr int most = 4;
  const Matrix& first = projections.begin()->weight;
  for_each_chunk({0, tokens}, longest_chunk(row_bytes(first)), [&](Range chunk) {
    const Index batches = divide_up(chunk.size(), tile_tokens);
    std::optional<Operand> operands[most];
    const Operand* operand_of[most];
    Index task_ends[most], tasks = 0;
    for (int index = 0; const Projection& each : projections) {
      if (index == 0 || block_format(each.weight) != operands[0]->format ||
          each.weight.order != first.order) {
        operands[index].emplace(processor, each.weight, chunk.size());
      }
      operand_of[index] = &*operands[operands[index] ? index : 0];
      task_ends[index++] = tasks += each.weight.layout.tiles * batches;
    }
    processor.pool.for_each_token(chunk.size(), [&](Index token) {
      for (int index = 0; const Projection& each : projections) {
        auto& operand = operands[index++];
        if (operand) operand->fill(token, x, chunk.begin + token, each.weight.order);
      }
    });
    for (auto& operand : operands) {
      if (operand) operand->finish();
    }
    const auto row_of = [&](Index token) { return token - chunk.begin; };
    processor.pool.for_each(tasks, [&](Index task, int) {
      int index = 0;
      while (task >= task_ends[index]) ++index;
      if (index > 0) task -= task_ends[index - 1];
      const Projection& projection = projections.begin()[index];
      const Tile tile{projection.weight, 0, task / batches};
      const Range batch = chunk.chunk(task % batches, batches);
      alignas(64) TileRow sums[tile_tokens];
      multiply(processor.kernels, tile, tile.end(), *operand_of[index], batch, row_of, sums);
      for (Index token = 0; projection.divisor != 1 && token < batch.size(); ++token) {
        for (float& sum : sums[token]) sum /= projection.divisor;
      }
      write(processor.kernels, tile, batch, sums, projection.out);
    });
  });
}

void project_each(const Processor& processor, const Matrix& weight, Indices ids, Input x,
                  Index tokens, Output out) {
  const Layout& layout = weight.layout;
  for_each_chunk({0, tokens}, longest_chunk(row_bytes(weight)), [&](Range chunk) {
    const Schedule schedule(processor.kernels, weight.experts, {}, {{}, ids, 1}, chunk);
    const Operand rows = slot_inputs(processor, weight, schedule, x + chunk.begin * layout.columns);
    project_down(processor, weight, schedule, rows, chunk.size(), out + chunk.begin * layout.rows);
  });
}

void experts(const Processor& processor, const Bank& bank, const Choices& choices, Input x,
             Index tokens, Output out) {
  const Index width = bank.gate_up.layout.columns;
  const bool by_slot = bank.gate_up.order;
  const Index bytes_per_token = (by_slot ? choices.top_k : 1) * row_bytes(bank.gate_up) +
                                choices.top_k * row_bytes(bank.down);
  for_each_chunk({0, tokens}, longest_chunk(bytes_per_token), [&](Range chunk) {
    const Schedule schedule(processor.kernels, bank.down.experts, bank.expert_map, choices, chunk);
    const Input rows = x + chunk.begin * width;
    const Operand input = by_slot ? slot_inputs(processor, bank.gate_up, schedule, rows)
                                  : token_inputs(processor, bank.gate_up, rows, chunk.size());
    Operand hidden(processor, bank.down, std::ssize(schedule.slots));
    project_up(processor, bank, schedule, input, hidden);
    project_down(processor, bank.down, schedule, hidden, chunk.size(), out + chunk.begin * width);
  });
}

}  // namespace moefuse
