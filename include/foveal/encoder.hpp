// Embedding models and rerankers: token ids in, one vector for each text out.
#pragma once

#include "foveal/engine.hpp"

namespace foveal {

struct EncoderOptions {
  /// Gives the logits of a reranker or another classifier, in place of embeddings.
  bool classify = false;
  /// For a language model that classifies: the logit is that of the first less that of the second.
  std::optional<std::pair<int64_t, int64_t>> yes_and_no;
  Quantization quantize = Quantization::kNone;  // of the weights that are not yet quantized
  /// Keeps to float32 where 16-bit integers, with an error of 1e-4, would multiply faster.
  bool exact = false;
  std::optional<int64_t> context;  // the most tokens of a text; default: the model's
  std::optional<Device> device;
};

struct EncoderInfo {
  std::string architecture;
  int64_t parameters = 0;
  int64_t vocabulary = 0;
  int64_t context = 0;
  int64_t size = 0;  // of each text's vector
  bool normalizes = false;
  int64_t bytes = 0;  // of the weights in memory
  std::string weight_format;
  std::string device;
  std::string warning;  // of unused tensors
};

struct EncoderText {
  std::vector<int64_t> tokens;  // with any special ones
  int64_t second_tokens = 0;    // the last so many are the second of a pair: BERT's token type 1
  int64_t prompt_tokens = 0;    // the first so many, which some models leave out of their pooling
};

/// One thread at a time may use an encoder.
class FOVEAL_API Encoder {
 public:
  /// `model` is a GGUF file, or a folder. Pooling, dense layers and normalization are as its files
  /// from sentence-transformers say.
  explicit Encoder(const std::filesystem::path& model, const EncoderOptions& options = {});
  Encoder(Encoder&&) noexcept;
  Encoder& operator=(Encoder&&) noexcept;
  ~Encoder();

  const EncoderInfo& info() const;
  /// Gives [texts, size]. A text's vector has the same bits whatever the others are.
  std::vector<float> encode(std::span<const EncoderText> texts);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace foveal
