#include "foveal/encoder.hpp"

#include "core/interrupt.hpp"
#include "engine/loading.hpp"
#include "engine/options.hpp"
#include "model/builder.hpp"
#include "runtime/readout.hpp"
#include "runtime/text_executor.hpp"

namespace foveal {

using namespace engine;

namespace {

/// Of a batch of several texts. Its activations then stay in the processor's cache.
constexpr int64_t kBatchTokens = 1056;

EngineOptions checked_options(const EncoderOptions& options) {
  const EngineOptions shared{.quantize = options.quantize,
                             .context = options.context,
                             .deterministic = true,
                             .device = options.device};
  check_options(shared);
  return shared;
}

ModelSpec read_encoder(const Checkpoint& checkpoint, Loader& loader) {
  const Family& family = find_family(checkpoint.config);
  const std::string type = checkpoint.config.text_model_type();
  constexpr std::array kDecoders{"llama", "mistral", "qwen2", "qwen3", "gemma3_text"};
  if (!family.only_encodes && std::ranges::count(kDecoders, type) == 0) {
    checkpoint.config.refuse("a model of type '", type, "' can neither embed nor rerank");
  }
  loader.wants_hidden_states = true;
  return family.build(checkpoint.config, loader);
}

Placement placement_of(ModelBackend& backend, const ModelSpec& model,
                       const EncoderOptions& options) {
  const int64_t context = std::min(options.context.value_or(model.context), model.context);
  require(context <= kMaxModelSize, "a context of ", context, " tokens is too long for an encoder");
  const bool narrow = model.weight_format == Format::kBfloat16 && !options.exact;
  return {.backend = backend,
          .kv_dtype = narrow ? DType::kBfloat16 : DType::kFloat32,
          .context = context,
          .deterministic = true,
          .max_tokens = std::max(context, kBatchTokens),
          .keeps_keys = false,
          .allows_int16 = !options.exact};
}

}  // namespace

struct Encoder::State {
  State(const Checkpoint& checkpoint, Loader loader, const EncoderOptions& options)
      : backend(make_backend(checked_options(options), nullptr)),
        model(read_encoder(checkpoint, loader)) {
    const ReadoutSpec spec = read_readout(checkpoint, loader, model, options);
    const Placement placement = placement_of(*backend, model, options);
    readout = std::make_unique<Readout>(spec);
    executor = std::make_unique<TextExecutor>(
        model, placement,
        [&](std::span<const std::byte> copied, int64_t) { checkpoint.release(copied); });
    info = {.architecture = checkpoint.config.text("model_type"),
            .parameters = model.parameters,
            .vocabulary = model.vocabulary(),
            .context = placement.context,
            .size = spec.size,
            .normalizes = !spec.steps.empty() && spec.steps.back().linear.parts.empty(),
            .bytes = executor->weight_bytes(),
            .weight_format = std::string(traits_of(model.weight_format).name),
            .device = backend->name(),
            .warning = model.warning};
  }

  void check(const EncoderText& text) const {
    const int64_t length = std::ssize(text.tokens);
    require(length <= info.context, "a text has ", length, " tokens, but the context holds only ",
            info.context);
    for (const int64_t token : text.tokens) {
      require(token >= 0 && token < info.vocabulary, "token id ", token,
              " is outside the vocabulary, which runs from 0 to ", info.vocabulary - 1);
    }
    for (const int64_t count : {text.second_tokens, text.prompt_tokens}) {
      require(count >= 0 && count <= length, "second_tokens or prompt_tokens is ", count,
              ", but its text has ", length, " tokens");
    }
  }

  std::unique_ptr<ModelBackend> backend;
  ModelSpec model;
  std::unique_ptr<Readout> readout;
  std::unique_ptr<TextExecutor> executor;
  EncoderInfo info;
};

Encoder::Encoder(const std::filesystem::path& model, const EncoderOptions& options) {
  const Checkpoint checkpoint = open_model(model);
  state_ = std::make_unique<State>(checkpoint, loader_of(checkpoint, options.quantize), options);
}

Encoder::Encoder(Encoder&&) noexcept = default;
Encoder& Encoder::operator=(Encoder&&) noexcept = default;
Encoder::~Encoder() = default;

const EncoderInfo& Encoder::info() const { return state_->info; }

std::vector<float> Encoder::encode(std::span<const EncoderText> texts) {
  for (const EncoderText& text : texts) state_->check(text);
  const int64_t width = state_->model.width();
  std::vector<float> vectors;
  vectors.reserve(texts.size() * info().size);
  while (!texts.empty()) {
    InterruptScope::throw_if_requested();
    int64_t count = 1;
    int64_t tokens = std::ssize(texts[0].tokens);
    while (count < std::min<int64_t>(std::ssize(texts), TextExecutor::kMaxTexts) &&
           tokens + std::ssize(texts[count].tokens) <= kBatchTokens) {
      tokens += std::ssize(texts[count++].tokens);
    }
    std::span<const float> hidden;
    if (tokens > 0) hidden = state_->executor->run(texts.first(count));
    for (const EncoderText& text : texts.first(count)) {
      state_->readout->pool(hidden.first(text.tokens.size() * width), width, text.prompt_tokens);
      hidden = hidden.subspan(text.tokens.size() * width);
    }
    state_->readout->finish(vectors);
    texts = texts.subspan(count);
  }
  return vectors;
}

}  // namespace foveal
