// An indexer on a GPU scores the keys of some tokens into scratch, and then selects among them.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/gpu/item.hpp"
#include "core/problem.hpp"

namespace foveal::gpu {

struct CandidateTable {
  CandidateTable(const Plan& plan, int64_t scratch_bytes) {
    const auto word = [](int64_t value) { return static_cast<uint32_t>(value); };
    for (const int64_t page : plan.pages) pages.push_back(word(page));
    for (const Request& request : plan.passes[0].requests) {
      for (int64_t query = 0; query < request.queries; ++query) {
        Range keys = plan.visible_keys(request, query);
        if (keys.empty()) keys = {};
        tokens.push_back({word(keys.begin), word(keys.end), word(request.first_page),
                          word(request.first_slot - request.keys.begin), word(request.batch),
                          word(request.first_query + query)});
        stride = std::max(stride, keys.size());
      }
    }
    // In coarse steps, so that a graph of launches serves a growing sequence for long.
    stride = round_up(stride, std::max<int64_t>(std::bit_floor<uint64_t>(stride / 4), 256));
    together =
        std::min<int64_t>(std::max<int64_t>(scratch_bytes / 4 / stride, 1), std::ssize(tokens));
  }

  std::vector<uint32_t> pages;
  std::vector<Candidates> tokens;
  int64_t stride = 1;  // scores for each token, a multiple of 256
  int64_t together;    // tokens whose scores fit
};

}  // namespace foveal::gpu
