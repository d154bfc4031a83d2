#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "foveal/engine.hpp"
#include "support/files.hpp"

namespace foveal::test {

/// A random Llama, usually of one layer.
struct TinyFiles {
  static constexpr int64_t kVocabulary = 50;
  static constexpr int64_t kWidth = 20;

  void write(size_t width = kWidth, size_t layers = 1) {
    create_directories(folder);
    std::ofstream(folder / "config.json")
        << R"({"model_type": "llama", "vocab_size": 50, "hidden_size": )" << width
        << R"(, "intermediate_size": )" << width << R"(, "num_hidden_layers": )" << layers
        << R"(, "num_attention_heads": 2, "tie_word_embeddings": true})";
    nlohmann::json header;
    size_t floats = 0;
    const auto add = [&](const std::string& name, const std::vector<size_t>& shape) {
      const size_t end = floats + (shape.size() == 1 ? width : shape[0] * width);
      header["model." + name + ".weight"] = {
          {"dtype", "F32"}, {"shape", shape}, {"data_offsets", {4 * floats, 4 * end}}};
      floats = end;
    };
    add("embed_tokens", {kVocabulary, width});
    add("norm", {width});
    for (size_t layer = 0; layer < layers; ++layer) {
      const std::string prefix = "layers." + std::to_string(layer) + ".";
      for (const char* name : {"input_layernorm", "post_attention_layernorm"})
        add(prefix + name, {width});
      for (const char* name : {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o",
                               "mlp.gate", "mlp.up", "mlp.down"}) {
        add(prefix + name + "_proj", {width, width});
      }
    }
    std::vector<float> values(floats);
    std::ranges::generate(values, [&] { return static_cast<float>(random() % 2001) / 1000 - 1; });
    table.assign(values.begin(), values.begin() + kVocabulary * static_cast<int64_t>(width));
    const std::string text = header.dump();
    const uint64_t size = text.size();
    weights.assign(reinterpret_cast<const char*>(&size), sizeof(size));
    weights.append(text).append(reinterpret_cast<const char*>(values.data()), 4 * floats);
    save(weights);
  }

  void save(const std::string& bytes) const {
    std::ofstream(folder / "model.safetensors", std::ios::binary) << bytes;
  }

  std::filesystem::path folder = temporary_path("model");
  std::mt19937 random{1};
  std::string weights;
  std::vector<float> table;  // of embeddings
};

class TinyModel : public testing::Test, protected TinyFiles {
 protected:
  void SetUp() override { write(); }
  void TearDown() override { remove_all(folder); }
};

}  // namespace foveal::test
