#pragma once

#include <vector>

#include "load/config.hpp"

namespace foveal::engine {

/// Rotary position embedding (RoPE), with any scaling: linear, Llama 3's, YaRN or LongRoPE.
struct Rope {
  std::vector<double> frequencies;  // radians per position, for each pair of features
  double magnitude = 1;             // of the cosines and sines
  double softmax_factor = 1;        // that YaRN gives the scale of MLA
  bool interleaved = false;
  int64_t original_context = 0;          // that the next two refer to
  std::vector<double> long_frequencies;  // LongRoPE's, for a longer context
  double query_growth = 0;               // Llama 4's attention temperature
  int64_t still_pairs = 0;               // interleaved ones that come before those that turn

  /// Of a layer with no position embedding (NoPE).
  static Rope none() { return {.frequencies = {0}}; }

  int64_t size() const { return 2 * (still_pairs + std::ssize(frequencies)); }
  /// One set of frequencies serves all positions, so that no key in the cache goes stale.
  Rope for_context(int64_t context) const;
  /// What a query at this position is multiplied by.
  double query_scale(int64_t position) const;
  /// Appends the cosines and then the sines of a position.
  void append(int64_t position, std::vector<float>& table, double scale = 1) const;
  bool operator==(const Rope&) const = default;
};

/// rope_scaling or else rope_parameters, if there is either.
std::optional<Config> rope_settings(const Config& config);

/// max_position_embeddings, unless YaRN reaches further. Users add that block and no more.
int64_t read_context(const Config& config);

/// `theta` serves unless the settings have their own.
Rope read_rope(const Config& config, const std::optional<Config>& settings, double theta,
               int64_t size);

/// Where each kind of layer has settings of its own, or else the key `theta`.
Rope rope_of_layers(const Config& config, const std::string& kind, const std::string& theta,
                    int64_t size);

}  // namespace foveal::engine
