#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "foveal/engine.hpp"

namespace foveal::test {

/// A random Llama of one layer.
struct TinyFiles {
  static constexpr int64_t kVocabulary = 50;
  static constexpr int64_t kWidth = 20;

  void write() {
    create_directories(folder);
    std::ofstream(folder / "config.json")
        << R"({"model_type": "llama", "vocab_size": 50, "hidden_size": 20, "intermediate_size": 20,
               "num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": true})";
    nlohmann::json header;
    size_t floats = 0;
    const auto add = [&](const std::string& name, const std::vector<size_t>& shape) {
      const size_t end = floats + (shape.size() == 1 ? 20 : shape[0] * 20);
      header["model." + name + ".weight"] = {
          {"dtype", "F32"}, {"shape", shape}, {"data_offsets", {4 * floats, 4 * end}}};
      floats = end;
    };
    add("embed_tokens", {kVocabulary, 20});
    for (const char* name :
         {"norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"}) {
      add(name, {20});
    }
    for (const std::string name : {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o",
                                   "mlp.gate", "mlp.up", "mlp.down"}) {
      add("layers.0." + name + "_proj", {20, 20});
    }
    std::vector<float> values(floats);
    std::ranges::generate(values, [&] { return static_cast<float>(random() % 2001) / 1000 - 1; });
    table.assign(values.begin(), values.begin() + kVocabulary * kWidth);
    const std::string text = header.dump();
    const uint64_t size = text.size();
    weights.assign(reinterpret_cast<const char*>(&size), sizeof(size));
    weights.append(text).append(reinterpret_cast<const char*>(values.data()), 4 * floats);
    save(weights);
  }

  void save(const std::string& bytes) const {
    std::ofstream(folder / "model.safetensors", std::ios::binary) << bytes;
  }

  std::filesystem::path folder = testing::TempDir() + "model" + std::to_string(getpid());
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
