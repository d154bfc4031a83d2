#include "model/readout.hpp"

#include <algorithm>

#include "core/path.hpp"
#include "model/builder.hpp"

namespace foveal::engine {
namespace {

using enum ReadoutSpec::Pooling;
using Step = ReadoutSpec::Step;

/// GGUF's pooling_type.
constexpr int64_t kGgufMean = 1, kGgufFirst = 2, kGgufLast = 3, kGgufRank = 4;

int64_t gguf_pooling(const Checkpoint& checkpoint) {
  return checkpoint.metadata ? checkpoint.config.integer("pooling_type", 0, kGgufRank, 0) : 0;
}

bool is_bidirectional(const Checkpoint& checkpoint) {
  return find_family(checkpoint.config).only_encodes ||
         attends_both_ways(checkpoint.config.of_text_model());
}

/// An entry of sentence-transformers' modules.json.
struct Module {
  std::string kind;
  std::filesystem::path folder;
};

std::vector<Module> modules_of(const Checkpoint& checkpoint) {
  const std::filesystem::path folder = from_utf8(checkpoint.source);
  std::error_code ignored;
  if (checkpoint.metadata || !exists(folder / "modules.json", ignored)) return {};
  std::vector<Module> modules;
  for (const Config& entry : Config::list(folder / "modules.json")) {
    const std::string type = entry.text("type");
    modules.push_back(
        {type.substr(type.rfind('.') + 1), folder / from_utf8(entry.text("path", ""))});
  }
  return modules;
}

void add_pooling(const Config& config, int64_t width, ReadoutSpec& readout) {
  // In the order of Pooling: each one's name, and its flag in older files.
  const Renames names{{"cls", "cls_token"},
                      {"max", "max_tokens"},
                      {"mean", "mean_tokens"},
                      {"mean_sqrt_len_tokens", "mean_sqrt_len_tokens"},
                      {"weightedmean", "weightedmean_tokens"},
                      {"lasttoken", "lasttoken"}};
  std::vector<std::string> modes = config.texts("pooling_mode");
  for (const auto& [name, flag] : config.has("pooling_mode") ? Renames{} : names) {
    if (config.flag(std::string("pooling_mode_").append(flag), false)) modes.emplace_back(name);
  }
  if (modes.empty()) modes = {"mean"};
  if (modes.size() > names.size()) config.refuse("has over ", names.size(), " pooling modes");
  for (const std::string& mode : modes) {
    const auto found = std::ranges::find(names, mode, &Renames::value_type::first);
    if (found == names.end()) config.refuse("the pooling mode '", mode, "' is not supported");
    readout.poolings.push_back(static_cast<ReadoutSpec::Pooling>(found - names.begin()));
  }
  readout.pools_prompt = config.flag("include_prompt", true);
  readout.size = width * std::ssize(modes);
}

/// Its outputs are as many as its tensor has rows.
Step& add_linear(Loader& loader, const std::string& name, ReadoutSpec& readout) {
  const StoredTensor& weight = loader.find(name + ".weight");
  const int64_t outputs = weight.shape.size() == 2 ? weight.shape[0] : 1;
  if (outputs < 1 || outputs > kMaxModelSize) weight.refuse("has ", outputs, " outputs");
  return readout.steps.emplace_back(
      Step{loader.linear(name, outputs, std::exchange(readout.size, outputs),
                         loader.has(name + ".bias"), Loader::Precision::kExact)});
}

void add_dense(const std::filesystem::path& folder, ReadoutSpec& readout) {
  const Checkpoint& files = readout.files.emplace_back(Checkpoint::open(folder));
  const std::string path = files.config.text("activation_function", "Tanh");
  const std::string function = path.substr(path.rfind('.') + 1);
  constexpr std::array<std::string_view, 4> kNames{"Identity", "Tanh", "GELU", "ReLU"};
  const auto* found = std::ranges::find(kNames, function);
  if (found == kNames.end()) files.config.refuse("the activation ", path, " is not supported");
  if (files.config.flag("use_residual", false))
    files.config.refuse("use_residual is not supported");
  Loader loader(files, {});
  add_linear(loader, "linear", readout).activation =
      static_cast<Step::Activation>(found - kNames.begin());
}

void add_modules(const Checkpoint& checkpoint, std::span<const Module> modules,
                 ReadoutSpec& readout) {
  for (const auto& [kind, folder] : modules) {
    const bool pooled = !readout.poolings.empty();
    if (kind == "Pooling" && !pooled) {
      add_pooling(Config(folder / "config.json"), readout.size, readout);
    } else if (kind == "Dense" && pooled) {
      add_dense(folder, readout);
    } else if (kind == "Normalize" && pooled) {
      readout.steps.emplace_back();
    } else if (kind != "Dropout" && (kind != "Transformer" || pooled)) {
      fail(ErrorCode::kBadFile, checkpoint.source, ": modules.json has ", kind,
           ", but foveal runs a Transformer, a Pooling, and then any Dense and Normalize");
    }
  }
}

void read_embedder(const Checkpoint& checkpoint, Loader& loader, ReadoutSpec& readout) {
  add_modules(checkpoint, modules_of(checkpoint), readout);
  if (!readout.poolings.empty()) return;
  const int64_t stated = gguf_pooling(checkpoint);
  const bool of_last =
      stated == kGgufLast || (stated != kGgufMean && !is_bidirectional(checkpoint));
  readout.poolings = {stated == kGgufFirst ? kFirst : of_last ? kLast : kMean};
  if (!checkpoint.metadata) return;
  for (const std::string name : {"dense_2", "dense_3"}) {
    if (loader.has(name + ".weight")) add_linear(loader, name, readout);
  }
  readout.steps.emplace_back();  // the files do not say, and llama.cpp normalizes
}

/// A language model says yes or no.
void read_answer(Loader& loader, const ModelSpec& model, const EncoderOptions& options,
                 ReadoutSpec& readout) {
  readout.poolings = {kLast};
  if (loader.has("cls.output.weight")) {
    Step& step = add_linear(loader, "cls.output", readout);
    if (readout.size != 2) return;
    step.activation = Step::kDifference;
  } else {
    if (!options.yes_and_no) loader.refuse("has no classifier, and no tokens for yes and no");
    const StoredMatrix head =
        loader.has("lm_head.weight")
            ? loader.matrix("lm_head.weight", {model.vocabulary(), model.width()})
            : model.embedding.parts[0].matrix;
    Step& step = readout.steps.emplace_back(Step{.activation = Step::kDifference});
    for (const int64_t token : {options.yes_and_no->first, options.yes_and_no->second}) {
      require(token >= 0 && token < head.rows, "yes_and_no has ", token, ", which is no token");
      step.linear.parts.push_back({head.part(token, 1), head.format});
    }
  }
  readout.size = 1;
}

void read_classifier(const Checkpoint& checkpoint, Loader& loader, ReadoutSpec& readout) {
  const Config& config = checkpoint.config;
  if (!loader.has("cls.output.weight")) {
    loader.refuse("has no classifier, so it gives embeddings but does not rerank");
  }
  if (!loader.has("cls.weight") && checkpoint.metadata) {
    loader.refuse("lacks its pooler, which llama.cpp's converter drops; use the safetensors");
  }
  const bool is_modern = config.text("model_type") == "modernbert";
  if (is_modern && config.text("classifier_activation", "gelu") != "gelu") {
    config.refuse("classifier_activation must be gelu");
  }
  readout.poolings = {is_modern && config.text("classifier_pooling", "cls") == "mean" ? kMean
                                                                                      : kFirst};
  add_linear(loader, "cls", readout).activation = is_modern ? Step::kGelu : Step::kTanh;
  const NormSpec norm =
      is_modern ? layer_norm(loader, "cls.norm", readout.size, config.positive("norm_eps", 1e-5))
                : NormSpec{};
  add_linear(loader, "cls.output", readout).norm = norm;
}

}  // namespace

Purpose purpose_of(const Checkpoint& checkpoint) {
  const std::vector<Module> modules = modules_of(checkpoint);
  const std::vector<std::string> classes = checkpoint.config.texts("architectures");
  // Qwen3's first rerankers differ from its chat models only in their names.
  if (checkpoint.tensors.contains("cls.output.weight") ||
      (!classes.empty() && classes[0].ends_with("ForSequenceClassification")) ||
      std::ranges::count(modules, "LogitScore", &Module::kind) > 0 ||
      checkpoint.source.find("Qwen3-Reranker") != std::string::npos) {
    return Purpose::kRerank;
  }
  const bool pools = !modules.empty() || gguf_pooling(checkpoint) != 0;
  return pools || is_bidirectional(checkpoint) ? Purpose::kEmbed : Purpose::kGenerate;
}

ReadoutSpec read_readout(const Checkpoint& checkpoint, Loader& loader, const ModelSpec& model,
                         const EncoderOptions& options) {
  ReadoutSpec readout{.size = model.width()};
  if (!options.classify) {
    require(purpose_of(checkpoint) != Purpose::kRerank, checkpoint.source,
            " is a reranker, which gives no embeddings");
    read_embedder(checkpoint, loader, readout);
  } else if (is_bidirectional(checkpoint)) {
    read_classifier(checkpoint, loader, readout);
  } else {
    require(purpose_of(checkpoint) != Purpose::kEmbed, checkpoint.source,
            " gives embeddings, but does not rerank");
    read_answer(loader, model, options, readout);
  }
  return readout;
}

}  // namespace foveal::engine
