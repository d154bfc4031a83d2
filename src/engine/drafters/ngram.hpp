#pragma once

#include "engine/drafters/drafter.hpp"
#include "engine/drafters/ngram_index.hpp"

namespace foveal::engine {

/// Prompt lookup: a sequence that repeats itself is likely to go on so.
class NgramDrafter final : public Drafter {
 public:
  void extend(Requests requests) override {
    for (Request* request : requests) {
      const auto [distance, matched] = indices_[request].find(request->tokens);
      if (matched < NgramIndex::kKey) continue;
      const int64_t depth = request->draft.depth();
      const auto held = static_cast<float>(matched + depth);  // the longer, the likelier to hold
      propose(*request, {{{request->tokens[request->length() - distance + depth % distance],
                           (held - 1.5F) / held}}});
    }
  }

  void forget(const Request& request) noexcept override { indices_.erase(&request); }

 private:
  std::map<const Request*, NgramIndex> indices_;
};

}  // namespace foveal::engine
