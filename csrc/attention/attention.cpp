#include "attention/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace moefuse {
namespace {

// With fewer queries for a KV head, most lanes of the prompt kernel would idle.
constexpr Index fewest_prompt_queries = 24;
// A lone token's context is cut up so that there are tasks for more threads than KV heads. The
// cuts depend on the context alone, so the result does not depend on the threads.
constexpr Index shortest_segment = 2 * attention_keys, most_segments = 16;

struct Job {
  const Processor& processor;
  const Heads& heads;
  const Context& context;
  const float* queries;
  float *out, *log_totals;

  Index group() const { return heads.query_heads / heads.kv_heads; }
  Index row(Index token, Index query_head) const { return token * heads.query_heads + query_head; }
  CachedHead cached(Index head, Range span) const {
    const CacheView &keys = context.keys, &values = context.values;
    return {keys.at(0, head),  values.at(0, head), keys.slot_bytes,
            values.slot_bytes, keys.type,          context.slots + span.begin,
            span.size(),       heads.width,        heads.value_width};
  }
};

// Each range holds numbers `token * group + member`, all of one sequence.
void attend_prompts(const Job& job, const std::vector<Range>& blocks) {
  const Index group = job.group(), count = std::ssize(blocks);
  const Index scratch_floats = prompt_scratch_floats(job.heads.width, job.heads.value_width);
  const auto scratch =
      job.processor.scratch.take<float>(job.processor.pool.size() * scratch_floats);
  job.processor.pool.for_each(job.heads.kv_heads * count, [&](Index task, int worker) {
    // Late blocks are the longest, so they go first and leave short ones to even the threads out.
    const Index head = task / count;
    const Range block = blocks[count - 1 - task % count];
    PromptQueries queries{static_cast<int>(block.size())};
    Range span{job.context.spans[block.begin / group].begin, 0};
    for (int lane = 0; lane < queries.count; ++lane) {
      const Index token = (block.begin + lane) / group, member = (block.begin + lane) % group;
      const Index row = job.row(token, head * group + member);
      queries.inputs[lane] = job.queries + row * job.heads.width;
      queries.outputs[lane] = job.out + row * job.heads.value_width;
      queries.log_totals[lane] = job.log_totals + row;
      queries.begins[lane] = static_cast<std::int32_t>(job.context.spans[token].begin - span.begin);
      queries.ends[lane] = static_cast<std::int32_t>(job.context.spans[token].end - span.begin);
      span.end = std::max(span.end, job.context.spans[token].end);
    }
    job.processor.kernels.attend_prompt(job.cached(head, span), queries,
                                        &scratch[worker * scratch_floats]);
  });
}

void attend_tokens(const Job& job, const std::vector<Index>& tokens) {
  struct Segment {
    Index token;
    Range span;
  };
  std::vector<Segment> segments;
  std::vector<Index> first_segments;
  for (const Index token : tokens) {
    const Range span = job.context.spans[token];
    const Index count = std::min(divide_up(span.size(), shortest_segment), most_segments);
    first_segments.push_back(std::ssize(segments));
    for (Index index = 0; index < count; ++index) {
      segments.push_back({token, span.chunk(index, count)});
    }
  }
  const Index group = job.group(), count = std::ssize(segments), width = job.heads.value_width;
  first_segments.push_back(count);

  ThreadPool& pool = job.processor.pool;
  Scratch& scratch = job.processor.scratch;
  const auto sums = scratch.take<float>(count * job.heads.query_heads * width);
  const auto softmaxes = scratch.take<PartialSoftmax>(count * job.heads.query_heads);
  const Index tasks = job.heads.kv_heads * count;
  const auto cached = [&](Index task) {
    return job.cached(task / count, segments[task % count].span);
  };
  pool.for_each(tasks, [&](Index task, int) {
    const Index head = task / count, first = task % count * job.heads.query_heads + head * group;
    const float* queries =
        job.queries + job.row(segments[task % count].token, head * group) * job.heads.width;
    job.processor.kernels.attend_token(cached(task), cached(std::min(task + 1, tasks - 1)), queries,
                                       group, &sums[first * width], &softmaxes[first]);
  });
  pool.for_each_token(std::ssize(tokens), [&](Index position) {
    const Index stride = job.heads.query_heads;
    for (Index head = 0; head < stride; ++head) {
      const Index begin = first_segments[position] * stride + head;
      const Index end = first_segments[position + 1] * stride;
      float largest = -INFINITY, total = 0, shares[most_segments];
      for (Index part = begin; part < end; part += stride) {
        largest = std::max(largest, softmaxes[part].largest);
      }
      for (Index part = begin, turn = 0; part < end; part += stride, ++turn) {
        shares[turn] = std::exp(softmaxes[part].largest - largest);
        total += shares[turn] * softmaxes[part].total;
      }
      job.log_totals[job.row(tokens[position], head)] = largest + std::log(total);
      float* out = job.out + job.row(tokens[position], head) * width;
      std::fill_n(out, width, 0.0f);
      for (Index part = begin, turn = 0; part < end; part += stride, ++turn) {
        job.processor.kernels.add_scaled(&sums[part * width], shares[turn] / total, width, out);
      }
    }
  });
}

}  // namespace

void CacheWriter::write(const float* row, Index width, const CacheView& cache, Index slot,
                        Index head) {
  kernels_.narrow(row, width, cache.at(slot, head), cache.type);
  if (cache.type != Element::float16) return;
  int found = 0;
  for (Index index = 0; index < width; ++index) {
    found |= (std::abs(row[index]) >= 65520) & (std::abs(row[index]) < INFINITY);
  }
  if (found) has_overflowed_ = true;
}

void CacheWriter::check() const {
  require(!has_overflowed_,
          "a key or value is too large for the float16 KV cache; load the model with "
          "dtype='float32'");
}

std::vector<Range> sequences_in(std::span<const Range> spans) {
  std::vector<Range> runs;
  for (Index token = 0; token < std::ssize(spans); ++token) {
    const Range last = spans[std::max<Index>(token - 1, 0)];
    const Index begin = spans[token].begin;
    const bool goes_on = begin == last.begin || (last.begin < begin && begin < last.end);
    if (runs.empty() || !goes_on) runs.push_back({token, token});
    ++runs.back().end;
  }
  return runs;
}

void attend(const Processor& processor, const Heads& heads, const Context& context,
            const float* queries, float* out, float* log_totals) {
  const Job job{processor, heads, context, queries, out, log_totals};
  std::vector<Range> blocks;
  std::vector<Index> lone_tokens;
  for (const auto [first, end] : sequences_in(context.spans)) {
    const Range run{first * job.group(), end * job.group()};
    if (heads.batch_invariant || run.size() < fewest_prompt_queries || end - first == 1) {
      for (Index token = first; token < end; ++token) lone_tokens.push_back(token);
      continue;
    }
    for (Index begin = run.begin; begin < run.end; begin += prompt_queries) {
      blocks.push_back({begin, std::min<Index>(begin + prompt_queries, run.end)});
    }
  }
  if (!blocks.empty()) attend_prompts(job, blocks);
  if (!lone_tokens.empty()) attend_tokens(job, lone_tokens);
}

}  // namespace moefuse
