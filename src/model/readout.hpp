// From the hidden states of a text to its embedding, or to a classifier's logits.
#pragma once

#include <list>

#include "foveal/encoder.hpp"
#include "load/loader.hpp"
#include "model/spec.hpp"

namespace foveal::engine {

struct ReadoutSpec {
  enum class Pooling { kFirst, kMax, kMean, kRootMean, kWeightedMean, kLast };
  /// x = activation(linear(norm(x))) or, with no parts, x scaled to unit length.
  struct Step {
    enum Activation { kLinear, kTanh, kGelu, kRelu, kDifference };  // of the first and the second

    Linear linear;
    Activation activation = kLinear;
    NormSpec norm;
  };

  std::vector<Pooling> poolings;  // side by side
  bool pools_prompt = true;
  std::vector<Step> steps;
  int64_t size = 0;
  std::list<Checkpoint> files;  // of the dense layers
};

/// What a checkpoint's files say that it is for.
enum class Purpose { kGenerate, kEmbed, kRerank };
Purpose purpose_of(const Checkpoint& checkpoint);

/// `loader` has built the model, whose family gave its classifier GGUF's names.
ReadoutSpec read_readout(const Checkpoint& checkpoint, Loader& loader, const ModelSpec& model,
                         const EncoderOptions& options);

}  // namespace foveal::engine
