// What a model takes of memory and arithmetic.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/model_backend.hpp"

namespace foveal {

struct Footprint {
  /// The layers that share page numbers of the KV cache.
  struct Pool {
    int64_t window = 0;  // the latest keys that a token sees, and then those that are kept
    int64_t keep = 0;
    /// Tokens out of sight whose pages stay, so that a prompt that differs near its end can resume.
    int64_t slack = 8 * kPageSize;
    int64_t size = 0;  // pages, once they are allocated
    int64_t page_bytes = 0;
    int64_t layer_page_bytes = 0;       // of the layer that takes most
    int64_t key_operations = 0;         // for each key that a token sees
    int64_t prompt_key_operations = 0;  // likewise in a prompt, for which latents are expanded
    int64_t host_page_bytes = 0;        // of page_bytes, in layers that are offloaded

    int64_t keys(int64_t length) const { return std::min(length, window + keep); }
    /// The fewest with which a sequence can reach this length. A window may begin inside a page.
    int64_t pages(int64_t length) const {
      return std::min(ceil_div(length, kPageSize),
                      ceil_div(window, kPageSize) + 1 + ceil_div(keep, kPageSize));
    }
  };

  /// Of a step of so many tokens, which choose their experts at random.
  double weight_bytes_read(int64_t tokens) const {
    const double idle = std::pow(1 - chosen_share, static_cast<double>(tokens));
    return static_cast<double>(dense_bytes) + static_cast<double>(expert_bytes) * (1 - idle);
  }
  int64_t cache_bytes_read(int64_t length) const {
    return sum([&](const Pool& pool) { return pool.keys(length) * pool.page_bytes / kPageSize; });
  }
  int64_t cache_bytes(int64_t length) const {
    return sum([&](const Pool& pool) { return pool.pages(length) * pool.page_bytes; });
  }
  /// Of the last token of a sequence of this length.
  int64_t attention_operations(int64_t length, bool prompt) const {
    return sum([&](const Pool& pool) {
      return pool.keys(length) * (prompt ? pool.prompt_key_operations : pool.key_operations);
    });
  }

  int64_t working_bytes() const { return activation_bytes + input_output_bytes; }

  /// The memory of a GPU alone, and that of what is offloaded from it.
  Footprint on_device() const {
    Footprint own = *this;
    own.weight_bytes -= host.weight_bytes;
    own.expert_bytes -= host.expert_bytes;
    for (Pool& pool : own.pools) pool.page_bytes -= pool.host_page_bytes;
    return own;
  }
  Footprint on_host() const {
    Footprint own{.weight_bytes = host.weight_bytes,
                  .expert_bytes = host.expert_bytes,
                  .activation_bytes = host.activation_bytes,
                  .pools = pools};
    for (Pool& pool : own.pools) pool.page_bytes = pool.host_page_bytes;
    return own;
  }

  int64_t weight_bytes = 0;                      // in memory, with the experts
  int64_t expert_bytes = 0;                      // of all routed experts
  double chosen_share = 0;                       // of those, by one token
  int64_t dense_bytes = 0;                       // that every step reads
  int64_t head_bytes = 0, draft_head_bytes = 0;  // of the output heads
  int64_t layer_operations = 0;
  int64_t tail_operations = 0;   // of those, which only a token whose logits are wanted needs
  int64_t activation_bytes = 0;  // of a full batch
  int64_t input_output_bytes = 0;
  std::vector<Pool> pools;
  struct {
    int64_t weight_bytes = 0, expert_bytes = 0, activation_bytes = 0;
  } host;  // of what is offloaded

 private:
  template <class Term>
  int64_t sum(const Term& term) const {
    int64_t total = 0;
    for (const Pool& pool : pools) total += term(pool);
    return total;
  }
};

}  // namespace foveal
