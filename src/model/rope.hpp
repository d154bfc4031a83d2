#pragma once

#include <array>
#include <vector>

#include "load/config.hpp"

namespace foveal::engine {

/// Rotary position embedding (RoPE), with any scaling: linear, Llama 3's, YaRN or LongRoPE.
struct Rope {
  /// M-RoPE turns some pairs by a token's row or column in an image. Text is alike on all axes.
  enum Axis : uint8_t { kTime, kRow, kColumn };
  using Position = std::array<int64_t, 3>;

  std::vector<double> frequencies;  // radians per position, for each pair of features
  double magnitude = 1;             // of the cosines and sines
  double softmax_factor = 1;        // that YaRN gives the scale of MLA
  bool interleaved = false;
  int64_t original_context = 0;          // that the next two refer to
  std::vector<double> long_frequencies;  // LongRoPE's, for a longer context
  double query_growth = 0;               // Llama 4's attention temperature
  int64_t still_pairs = 0;               // interleaved ones that come before those that turn
  std::vector<Axis> axes;                // of each frequency, unless all are of time

  /// Of a layer with no position embedding (NoPE).
  static Rope none() { return {.frequencies = {0}}; }

  int64_t size() const { return 2 * (still_pairs + std::ssize(frequencies)); }
  /// One set of frequencies serves all positions, so that no key in the cache goes stale.
  Rope for_context(int64_t context) const;
  /// What a query at this position is multiplied by.
  double query_scale(int64_t position) const;
  /// Appends the cosines and then the sines of a position.
  void append(Position position, std::vector<float>& table, double scale = 1) const;
  bool operator==(const Rope&) const = default;
};

/// rope_scaling or else rope_parameters, if there is either.
std::optional<Config> rope_settings(const Config& config);

/// max_position_embeddings, unless YaRN reaches further. Users add that block and no more.
int64_t read_context(const Config& config);

/// `theta` serves unless the settings have their own.
Rope read_rope(const Config& config, const std::optional<Config>& settings, double theta,
               int64_t size);

/// Qwen3-VL's M-RoPE: the axes take turns, each for as many pairs as mrope_section gives it.
void interleave_axes(const Config& config, std::vector<int64_t> usual_sections, Rope& rope);

/// Where each kind of layer has settings of its own, or else the key `theta`.
Rope rope_of_layers(const Config& config, const std::string& kind, const std::string& theta,
                    int64_t size);

}  // namespace foveal::engine
