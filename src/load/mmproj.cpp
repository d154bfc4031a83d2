#include "load/mmproj.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace foveal {
namespace {

std::string_view model_type_of(const Config& metadata, const Renames& types) {
  if (metadata.text("general.architecture", "") != "clip") {
    metadata.refuse("is no mmproj file, which holds a vision tower");
  }
  const std::string type =
      metadata.text("clip.vision.projector_type", metadata.text("clip.projector_type", "none"));
  std::string known;
  for (const auto& [name, model_type] : types) {
    if (name == type) return model_type;
    known.append(known.empty() ? "" : ", ").append(name);
  }
  metadata.refuse("the projector type '", type, "' is not supported; foveal runs ", known);
}

/// Early files have the names of the MLP's two projections the wrong way round, and may misstate
/// its size. Gives that size.
int64_t mend_mlp(StoredTensors& tensors, int64_t width) {
  const auto first = tensors.find("v.blk.0.ffn_up.weight");
  if (first == tensors.end() || first->second.shape.size() != 2) return 0;
  const std::vector<int64_t> shape = first->second.shape;
  if (shape[1] == width) return shape[0];
  for (auto& [name, tensor] : tensors) {
    const size_t at = name.find("ffn_up");
    if (at == name.npos) continue;
    const auto other = tensors.find(std::string(name).replace(at, 6, "ffn_down"));
    if (other != tensors.end()) std::swap(tensor, other->second);
  }
  return shape[1];
}

}  // namespace

const Renames kMmprojNames{{"^v.blk.", "model.layers."},
                           {"^v.", ""},
                           {".ln1.", ".input_layernorm."},
                           {".attn_qkv.", ".self_attn.qkv_proj."},
                           {".attn_q.", ".self_attn.q_proj."},
                           {".attn_k.", ".self_attn.k_proj."},
                           {".attn_v.", ".self_attn.v_proj."},
                           {".attn_out.", ".self_attn.o_proj."},
                           {".attn_q_norm.", ".self_attn.q_norm."},
                           {".attn_k_norm.", ".self_attn.k_norm."},
                           {".ffn_gate.", ".mlp.gate_proj."},
                           {".ffn_up.", ".mlp.up_proj."},
                           {".ffn_down.", ".mlp.down_proj."}};

void translate_mmproj(Checkpoint& checkpoint, const Renames& types) {
  using Json = nlohmann::json;
  const Config metadata = checkpoint.config;
  const auto copied = [&](const Renames& keys) {
    Json object = Json::object();
    for (const auto& [from, to] : keys) {
      if (const Json* value = metadata.find(std::string("clip.vision.").append(from))) {
        object[to] = *value;
      }
    }
    return object;
  };
  Json whole = copied({{"projector.scale_factor", "scale_factor"}});
  whole["model_type"] = model_type_of(metadata, types);
  whole["text_config"] = copied({{"projection_dim", "hidden_size"}});
  whole["image_processor"] = copied({{"image_mean", "image_mean"},
                                     {"image_std", "image_std"},
                                     {"image_min_pixels", "min_pixels"},
                                     {"image_max_pixels", "max_pixels"}});
  whole["image_processor"]["size"] = copied({{"preproc_image_size", "longest_edge"}});

  Json& vision = whole["vision_config"] =
      copied({{"embedding_length", "hidden_size"},
              {"block_count", "num_hidden_layers"},
              {"attention.head_count", "num_attention_heads"},
              {"attention.layer_norm_epsilon", "layer_norm_eps"},
              {"attention.layer_norm_epsilon", "rms_norm_eps"},
              {"image_size", "image_size"},
              {"patch_size", "patch_size"},
              {"spatial_merge_size", "spatial_merge_size"},
              {"projector.scale_factor", "pooling_kernel_size"}});
  vision["intermediate_size"] =
      mend_mlp(checkpoint.tensors, metadata.integer("clip.vision.embedding_length", 1, INT32_MAX));
  Json& tapped = vision["deepstack_visual_indexes"] = Json::array();
  if (const std::string key = "clip.vision.is_deepstack_layers"; metadata.has(key)) {
    for (int64_t layer = 0; const bool is_tapped : metadata.flags(key)) {
      if (is_tapped) tapped.push_back(layer);
      ++layer;
    }
  }
  checkpoint.config = {std::make_shared<Json>(std::move(whole)), checkpoint.source};
}

}  // namespace foveal
