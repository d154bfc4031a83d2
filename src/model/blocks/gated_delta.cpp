#include "model/blocks/gated_delta.hpp"

#include "core/error.hpp"

namespace foveal {
namespace {

static_assert(kDeltaChunk == kPageSize);

/// [tokens, heads, size] as [1, heads, tokens, size].
Tensor heads_first(Tensor x) {
  std::swap(x.shape[0], x.shape[1]);
  std::swap(x.strides[0], x.strides[1]);
  return insert_axis(x, 0);
}

int32_t word(int64_t value) { return static_cast<int32_t>(value); }

}  // namespace

/// A group has one key head or, if heads are tiled, one of each.
void Recurrence::divide(Rank rank) {
  const int64_t group = whole.tiled ? whole.key_heads : whole.heads / whole.key_heads;
  own_heads_ = divide_heads(rank, whole.heads, group, whole.value_size, block_);
  own_key_heads_ =
      whole.tiled ? own_heads_.shift(-round_down(own_heads_.begin, group)).intersect({0, group})
                  : groups_of(own_heads_, group);
  shape.heads = own_heads_.size();
  shape.key_heads = own_key_heads_.size();
}

void Recurrence::configure(const ModelBackend& /*backend*/, const CacheOptions& /*options*/,
                           std::vector<Footprint::Pool>& pools) {
  const auto add = [&](int64_t window, int64_t slack, int64_t first, int64_t second) {
    pools.push_back({.window = window,
                     .slack = slack,
                     .page_bytes = 4 * static_cast<int64_t>(layers_) * (first + second),
                     .layer_page_bytes = 4 * std::max(first, second)});
    return pools.size() - 1;
  };
  // One snapshot to spare serves a next turn whose template has rewritten the end of this prompt.
  snapshot_pool_ = add(kPageSize + 1, kPageSize, shape.key_size * shape.values(),
                       (shape.taps - 1) * shape.channels());
  log_pool_ = add(1, 0, shape.heads * delta_log_floats(shape.key_size, shape.value_size),
                  kPageSize * shape.channels());
}

void Recurrence::allocate(ModelBackend& backend, std::span<const int64_t> pages,
                          int64_t /*context*/) {
  const int64_t snapshots = pages[snapshot_pool_];
  const int64_t logs = pages[log_pool_];
  require(std::max(snapshots, logs) * kPageSize < INT32_MAX / 4, "the cache has too many pages");
  const auto floats = [&](std::initializer_list<int64_t> sizes) {
    return backend.allocate(DType::kFloat32, sizes);
  };
  while (memory_.size() < layers_) {
    memory_.push_back(
        {floats({snapshots, shape.heads, shape.key_size, shape.value_size}),
         floats({snapshots * (shape.taps - 1), shape.channels()}),
         floats({logs, shape.heads, 1, delta_log_floats(shape.key_size, shape.value_size)}),
         floats({logs * kPageSize, shape.channels()})});
  }
  links_ = backend.allocate(DType::kInt32, {Step::kMaxTokens, shape.taps + 2});
}

void Recurrence::prepare(const Forward& forward) {
  jobs_.clear();
  words_.clear();
  for (const Step::Part& part : forward.step.parts) {
    const std::vector<int64_t>& snapshots = (*part.pages)[snapshot_pool_];
    const int64_t first_page = part.positions.begin / kPageSize;
    for (int64_t page = first_page; page * kPageSize < part.positions.end; ++page) {
      const Range own = part.positions.intersect(Range{0, kPageSize}.shift(page * kPageSize));
      // Nothing goes back into a page that one step has filled: guesses are far fewer.
      const DeltaJob job{.round = word(page - first_page),
                         .batch = 0,
                         .first_token = word(part.first_token + own.begin - part.positions.begin),
                         .tokens = word(own.size()),
                         .first_place = word(own.begin % kPageSize),
                         .from_state = page > 0 ? word(snapshots[page - 1]) : -1,
                         .to_state = own.end % kPageSize == 0 ? word(snapshots[page]) : -1,
                         .log = own.size() < kPageSize ? word((*part.pages)[log_pool_][page]) : -1};
      jobs_.push_back(job);
      for (int64_t position = own.begin; position < own.end; ++position) link(part, position, job);
    }
  }
  step_links_ = slice(links_, 0, {0, forward.step.size()});
  forward.backend.write({words_.data(), DType::kInt32, shape_of(step_links_).sizes}, step_links_);
}

void Recurrence::link(const Step::Part& part, int64_t position, const DeltaJob& job) {
  const int64_t kept = shape.taps - 1;
  const int64_t begin = part.positions.begin;
  const int64_t page_begin = round_down(begin, kPageSize);
  for (int64_t seen = position - kept; seen <= position; ++seen) {
    const auto add = [&](Convolution::Source source, int64_t row) {
      words_.push_back(word(4 * row + source));
    };
    if (seen < 0) {
      add(Convolution::kZeros, 0);
    } else if (seen >= begin) {
      add(Convolution::kStep, part.first_token + seen - begin);
    } else if (seen >= page_begin) {
      add(Convolution::kRecent, part.slot(log_pool_, seen));
    } else {
      const int64_t snapshot = (*part.pages)[snapshot_pool_][seen / kPageSize];
      add(Convolution::kTails, (snapshot + 1) * kept - (page_begin - seen));
    }
  }
  words_.push_back(job.log < 0 ? -1 : word(part.slot(log_pool_, position)));
  words_.push_back((position + 1) % kPageSize == 0 ? word(job.to_state * kept) : -1);
}

void GatedDelta::place(Placer& placer) {
  const Recurrence::Shape& whole = recurrence.whole;
  const Recurrence::Shape& shape = recurrence.shape;
  const Range own = recurrence.own_heads();
  const Range keys = features_of(recurrence.own_key_heads(), shape.key_size);
  const Range values = features_of(own, shape.value_size);
  const std::array channels{keys, keys.shift(whole.keys()), values.shift(2 * whole.keys())};
  placer.outputs(
      inputs,
      {{0, channels[0]}, {0, channels[1]}, {0, channels[2]}, {1, values}, {2, own}, {3, own}});
  placer.inputs(output, values);
  if (placer.rank.count == 1) return;

  gates = {slice(gates, 1, own), gates.memory};
  const std::span<float> all = placer.loader.backend.read(taps);
  taps = placer.loader.array({shape.taps, shape.channels()}, [&](int64_t index) {
    const int64_t channel = index % shape.channels();
    const int64_t kind = std::min<int64_t>(channel / shape.keys(), 2);
    return all[index / shape.channels() * whole.channels() + channels[kind].begin + channel -
               kind * shape.keys()];
  });
}

int64_t GatedDelta::measure(Footprint& footprint) const {
  const Recurrence::Shape& shape = recurrence.shape;
  footprint.add(*inputs);
  footprint.add(*output);
  footprint.layer_operations += 6 * shape.key_size * shape.values();
  return floats(
      {inputs->outputs, shape.channels(), shape.values(), shape.values(), output->outputs});
}

void GatedDelta::run(Forward& forward) {
  const Recurrence::Shape& shape = recurrence.shape;
  const Recurrence::Memory& memory = recurrence.memory(layer);
  const int64_t tokens = forward.step.size();
  const Tensor all = forward.project("delta inputs", forward.residual, norm, *inputs);
  const Tensor mixed = forward.take(tokens, shape.channels());
  forward.timed("convolution", [&] {
    forward.backend.convolve({slice(all, 1, {0, shape.channels()}), taps, recurrence.links(),
                              memory.recent, memory.tails, mixed});
  });

  const auto values_of = [&](const Tensor& x, int64_t first = 0) {
    return heads_of(x, shape.heads, shape.value_size, first);
  };
  const int64_t first_gate = shape.channels() + shape.values();
  const Tensor recalled = values_of(forward.take(tokens, shape.values()));
  forward.apply_delta_rule(
      {.jobs = recurrence.jobs(),
       .q = heads_first(heads_of(mixed, shape.key_heads, shape.key_size)),
       .k = heads_first(heads_of(mixed, shape.key_heads, shape.key_size, shape.keys())),
       .v = heads_first(values_of(mixed, 2 * shape.keys())),
       .out = heads_first(recalled),
       .log_decay = heads_first(heads_of(all, shape.heads, 1, first_gate + shape.heads)),
       .beta = heads_first(heads_of(all, shape.heads, 1, first_gate)),
       .states = memory.states,
       .logs = memory.logs,
       .gates = gates,
       .scale = 1 / std::sqrt(static_cast<float>(shape.key_size)),
       .normalizes = true,
       .tiled = shape.tiled});
  const Tensor gated = forward.take(tokens, shape.values());
  forward.blend({.x = recalled,
                 .norm = &head_norm,
                 .activation = Blend::kSilu,
                 .gate = values_of(all, shape.channels())},
                values_of(gated));
  forward.add_to_residual("delta output", gated, *output);
}

}  // namespace foveal
