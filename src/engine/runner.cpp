#include "engine/runner.hpp"

#include <chrono>

#include "core/scope_exit.hpp"
#include "engine/agreement.hpp"
#include "engine/backends.hpp"
#include "engine/defaults.hpp"

namespace foveal {
namespace {

constexpr int64_t kMostScores = 1024;

void check_options(const EngineOptions& options) {
  const DType dtype = options.kv_dtype.value_or(DType::kFloat32);
  require(dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBfloat16 ||
              dtype == DType::kInt8,
          "kv_dtype is ", dtype, ", but must be float32, float16, bfloat16 or int8");
  require(options.quantize >= Quantization::kNone && options.quantize <= Quantization::kQ4_K,
          "quantize is ", static_cast<int>(options.quantize), ", which names no quantization");
  require(options.context.value_or(1) > 0, "context is ", options.context.value_or(1),
          ", but must be 1 or more");
  if (!options.ring) return;
  require(*options.ring > 0, "ring is ", *options.ring, ", but must be 1 or more");
  require(options.keep >= 0 && options.keep < *options.ring, "keep is ", options.keep,
          ", but must be from 0 to one less than the ring, ", *options.ring);
}

Model build_model(const Checkpoint& checkpoint, ModelBackend& backend, const EngineOptions& options,
                  LoadOptions loading) {
  if (options.quantize != Quantization::kNone) {
    loading.quantize = options.quantize == Quantization::kQ8_0 ? Format::kQ8_0 : Format::kQ4_K;
  }
  const Ring ring = options.ring ? Ring{*options.ring, options.keep} : Ring{};
  return {checkpoint, backend, loading, options.kv_dtype, ring, options.deterministic};
}

LoadOptions loading_for(const EngineOptions& options, const MemoryPlan& memory, int64_t bytes) {
  const Residence dense = options.lock ? Residence::kLocked : Residence::kCopied;
  LoadOptions loading{.dense = dense,
                      .experts = memory.experts_mapped ? Residence::kMapped : dense};
  if (options.progress) {
    loading.progress = [&options, bytes](int64_t done) {
      options.progress(std::min(done, bytes), bytes);
    };
  }
  return loading;
}

MemoryPlan memory_for(const Checkpoint& checkpoint, const EngineOptions& options, Cluster* cluster,
                      const Survey& survey, const Capacity& capacity) {
  if (cluster) check_agreement(*cluster, checkpoint, options, survey.footprint);
  MemoryPlan plan = plan_memory(survey.footprint, options, survey.info.context, capacity);
  if (cluster) settle_memory(*cluster, plan);
  return plan;
}

}  // namespace

Survey::Survey(const Checkpoint& checkpoint, const EngineOptions& options, Cluster* cluster) {
  check_options(options);
  const auto backend = make_backend(options, cluster);
  const Model model = build_model(checkpoint, *backend, options, {.dry = true});
  const int64_t trained = model.trained_context();
  const int64_t asked = options.ring.value_or(options.context.value_or(trained));
  require(asked <= trained, options.ring ? "ring is " : "context is ", asked,
          ", but the model has only ", trained, " positions");
  footprint = model.footprint();
  info = {
      .architecture = checkpoint.config.text("model_type"),
      .parameters = footprint.parameters,
      .vocabulary = model.vocabulary(),
      .context = std::min(options.context.value_or(options.ring ? kEndless : trained), kEndless),
      .weight_format = std::string(traits_of(model.weight_format()).name),
      .kv_dtype = model.cache_type(),
      .device = backend->name()};
  read_defaults(checkpoint, info);
}

Runner::Runner(Checkpoint checkpoint, const EngineOptions& options, Cluster* cluster)
    : Runner(std::move(checkpoint), options, cluster, Survey(checkpoint, options, cluster)) {}

Runner::Runner(Checkpoint&& checkpoint, const EngineOptions& options, Cluster* cluster,
               const Survey& survey)
    : backend_(make_backend(options, cluster)),
      memory_(memory_for(checkpoint, options, cluster, survey, backend_->capacity())),
      info_(survey.info),
      model_(build_model(checkpoint, *backend_, options,
                         loading_for(options, memory_, survey.footprint.weight_bytes))),
      scheduler_(model_.footprint(), memory_.pages, memory_.context) {
  info_.context = memory_.context;
  info_.experts_mapped = memory_.experts_mapped;
  if (memory_.experts_mapped) files_ = std::move(checkpoint.files);
  model_.allocate(memory_.pages, memory_.context);
  if (cluster) relay_.emplace(*cluster);
}

std::span<float> Runner::forward(const Step& step, Profile* profile) {
  return relay_ ? relay_->lead(model_, step, profile) : model_.forward(step, profile);
}

void Runner::follow() {
  if (relay_) relay_->follow(model_);
}

void Runner::check_tokens(std::span<const int64_t> tokens, int64_t length) const {
  require(!tokens.empty(), "the prompt is empty, but needs at least one token");
  require(length <= info_.context, "the prompt has ", length,
          " tokens, but the context holds only ", info_.context);
  for (const int64_t token : tokens) {
    require(token >= 0 && token < info_.vocabulary, "token id ", token,
            " is outside the vocabulary, which runs from 0 to ", info_.vocabulary - 1);
  }
}

void Runner::check(const Generation& generation) const {
  check_tokens(generation.prompt, std::ssize(generation.prompt));
  check_sampling(generation.sampling);
  require(generation.max_tokens.value_or(0) >= 0, "max_tokens is ",
          generation.max_tokens.value_or(0), ", but must be 0 or more");
  const int64_t scores = generation.scores.value_or(0);
  require(scores >= 0 && scores <= kMostScores, "scores is ", scores, ", but must be from 0 to ",
          kMostScores);
  for (const auto& [token, bias] : generation.logit_bias) {
    check_tokens({&token, 1}, 1);
    require(bias < 1e30, "logit_bias is ", bias, " for token ", token, ", but must be below 1e30");
  }
}

int64_t Runner::submit(Generation generation) {
  check(generation);
  return scheduler_.submit(std::move(generation));
}

std::vector<Progress> Runner::step() {
  try {
    const auto start = std::chrono::steady_clock::now();
    const Step& step = scheduler_.schedule();
    const std::span<float> logits = step.size() > 0 ? forward(step) : std::span<float>();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    return scheduler_.commit(logits, info_.vocabulary, taken.count());
  } catch (const std::bad_alloc&) {
    return scheduler_.fail_step();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kOutOfMemory) throw;
    return scheduler_.fail_step();
  }
}

int64_t Runner::open_tape() {
  tapes_.try_emplace(next_tape_, scheduler_.store());
  return next_tape_++;
}

std::span<float> Runner::feed(std::span<const int64_t> tapes, std::span<const int64_t> tokens,
                              int64_t outputs, Profile* profile) {
  const int64_t count = std::ssize(tokens) / std::max<int64_t>(std::ssize(tapes), 1);
  require(!tapes.empty() && count * std::ssize(tapes) == std::ssize(tokens) && outputs >= 0 &&
              outputs <= count,
          "tokens and outputs must divide evenly among the tapes");
  for (const int64_t tape : tapes) check_tokens(tokens, tapes_.at(tape).length() + count);

  gathered_.clear();
  Step step;
  std::vector<Pages*> members;
  const auto run = [&] {
    const std::span<float> logits = forward(step, profile);
    for (size_t part = 0; part < members.size(); ++part) {
      members[part]->advance(step.parts[part].positions.size());
    }
    step.clear();
    members.clear();
    return logits;
  };
  const auto gather = [&](std::span<const float> logits) {
    gathered_.insert(gathered_.end(), logits.begin(), logits.end());
  };
  for (int64_t index = 0; index < std::ssize(tapes); ++index) {
    Pages& pages = tapes_.at(tapes[index]);
    for (int64_t done = 0; done < count;) {
      if (done > 0 || step.size() == Step::kMaxTokens || step.outputs.size() == Step::kMaxOutputs) {
        gather(run());
      }
      const int64_t silent = std::max<int64_t>(count - outputs - done, 0);
      const int64_t wanted = std::min({count - done, Step::kMaxTokens - step.size(),
                                       silent + Step::kMaxOutputs - std::ssize(step.outputs)});
      const int64_t size = scheduler_.reserve(pages, wanted);
      if (size == 0) fail(ErrorCode::kOutOfMemory, "the cache is too small for these sequences");
      step.add(tokens.subspan(index * count + done, size), pages.length(), pages.lists(),
               std::max<int64_t>(size - silent, 0));
      members.push_back(&pages);
      done += size;
    }
  }
  const std::span<float> last = run();
  if (gathered_.empty()) return last;
  gather(last);
  return gathered_;
}

std::vector<float> Runner::logits(std::span<const int64_t> tokens) {
  check_tokens(tokens, std::ssize(tokens));
  std::vector<float> all;
  all.reserve(tokens.size() * info_.vocabulary);
  const int64_t tape = open_tape();
  const ScopeExit closing([&] { close_tape(tape); });
  while (!tokens.empty()) {
    const int64_t count = std::min(std::ssize(tokens), Step::kMaxOutputs);
    const std::span<float> some = feed({&tape, 1}, tokens.first(count), count);
    all.insert(all.end(), some.begin(), some.end());
    tokens = tokens.subspan(count);
  }
  return all;
}

}  // namespace foveal
