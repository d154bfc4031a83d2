#include "engine/relay.hpp"

#include "core/interrupt.hpp"

namespace foveal {

std::span<float> Relay::lead(Model& model, const Step& step, Profile* profile) {
  if (broken_) fail(ErrorCode::kUnavailable, "the ranks are out of step, since one has failed");
  InterruptScope::throw_if_requested();
  const InterruptScope deaf([]() noexcept { return false; });
  write(step);
  try {
    record(profile, {"send the step"}, [&] { cluster_.broadcast(words_); });
    return model.forward(step, profile);
  } catch (const std::exception& error) {
    broken_ = true;
    fail(ErrorCode::kUnavailable, "a step across the ranks failed: ", error.what());
  }
}

void Relay::follow(Model& model) {
  Step step;
  std::vector<PageLists> pages;
  for (cluster_.broadcast(words_); !words_.empty(); cluster_.broadcast(words_)) {
    read(step, pages);
    model.forward(step);
  }
}

void Relay::dismiss(Cluster& cluster) {
  std::vector<int64_t> nothing;
  cluster.broadcast(nothing);
}

void Relay::write(const Step& step) {
  const auto put = [&](const std::vector<int64_t>& list) {
    words_.push_back(std::ssize(list));
    words_.insert(words_.end(), list.begin(), list.end());
  };
  words_.assign(1, std::ssize(step.parts));
  put(step.tokens);
  put(step.outputs);
  for (const auto& [first_token, positions, pages] : step.parts) {
    words_.insert(words_.end(), {first_token, positions.begin, positions.end, std::ssize(*pages)});
    for (const std::vector<int64_t>& list : *pages) put(list);
  }
}

void Relay::read(Step& step, std::vector<PageLists>& pages) const {
  auto next = words_.begin();
  const auto get = [&](std::vector<int64_t>& list) {
    const int64_t size = *next++;
    list.assign(next, next + size);
    next += size;
  };
  pages.resize(*next++);
  get(step.tokens);
  get(step.outputs);
  step.parts.clear();
  for (PageLists& own : pages) {
    step.parts.push_back({next[0], {next[1], next[2]}, &own});
    own.resize(next[3]);
    next += 4;
    for (std::vector<int64_t>& list : own) get(list);
  }
}

}  // namespace foveal
