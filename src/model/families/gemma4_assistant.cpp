// Gemma 4's assistant is a draft head in a checkpoint of its own: a few narrow layers, which have
// no keys, and attend to those of the model's last layers.
#include "model/families/gemma4.hpp"

namespace foveal::engine {

bool is_assistant(const Config& config) {
  const std::string type = config.text("model_type", "");
  return type == "gemma4_assistant" || type == "gemma4_unified_assistant";
}

void add_assistant(ModelSpec& model, const Config& given, Loader& loader) {
  Builder builder(given, loader, gemma4::kDefaults);
  const int64_t width = given.integer("backbone_hidden_size", 1, kMaxModelSize);
  if (model.cache_owners[1] == nullptr || width != model.width() ||
      builder.model.vocabulary() != model.vocabulary()) {
    given.refuse("is the assistant of a Gemma 4 with a hidden size of ", width, " and ",
                 builder.model.vocabulary(), " tokens, which the model is not");
  }
  DraftHead head{.input = loader.linear("pre_projection", builder.width, 2 * width),
                 .output = loader.linear("post_projection", width, builder.width)};
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    gemma4::add_layer(builder, layer, true, 0, model.cache_owners);
  }
  loader.skip("masked_embedding.");  // which only narrows the search of the output head
  ModelSpec own = builder.finish();
  head.blocks = std::move(own.blocks);
  head.final_norm = own.final_norm;
  head.head = own.head.value_or(own.embedding);
  model.draft_head = std::move(head);
  if (model.warning.empty()) model.warning = own.warning;
}

}  // namespace foveal::engine
