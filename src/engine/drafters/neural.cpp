#include "engine/drafters/neural.hpp"

#include <chrono>

namespace foveal::engine {
namespace {

constexpr int64_t kCatchUpChunk = Batch::kMaxTokens;

double head_share(int64_t head_bytes, const LoadedModel& target) {
  return static_cast<double>(head_bytes) / target.footprint.weight_bytes_read(1);
}

}  // namespace

std::span<const float> NeuralDrafter::run(Requests asking) {
  batch_.vocabulary = useful_vocabulary(asking);
  const auto start = std::chrono::steady_clock::now();
  const auto [logits, hidden] = run_(batch_);
  const size_t size = asking.empty() ? 0 : logits.size() / asking.size();
  for (size_t row = 0; Request* request : asking) {
    const std::span own = logits.subspan(size * row++, std::min<size_t>(size, batch_.vocabulary));
    propose(*request, request->sampler.guess(own, request->draft.depth()));
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  costs_.observe(batch_.size(), taken.count());
  return hidden;
}

/// BPE numbers tokens by how common they are, so a text mostly keeps to the start of the
/// vocabulary. A token that is out of reach costs about one step of the target.
int64_t NeuralDrafter::useful_vocabulary(Requests asking) const {
  constexpr int64_t kParts = 8;
  constexpr int64_t kRecent = 512;
  const int64_t part = round_up(ceil_div(vocabulary_, kParts), 64);
  const int64_t special = vocabulary_ - vocabulary_ / 128;  // from here on, and seldom in replies
  std::array<double, kParts> uses{};
  double all = kParts;
  for (const Request* request : asking) {
    for (const int64_t token :
         std::span(request->tokens).last(std::min(request->length(), kRecent))) {
      if (token < special) ++uses[token / part];
      ++all;
    }
  }
  int64_t best = kParts;
  double saving = 0;
  double most = 0;
  for (int64_t parts = kParts - 1; parts > 0; --parts) {
    saving += head_share_ / kParts - (uses[parts] + 1) / all;
    if (saving > most) std::tie(most, best) = std::pair(saving, parts);
  }
  return std::min(best * part, vocabulary_);
}

ModelDrafter::ModelDrafter(std::unique_ptr<LoadedModel> model, const LoadedModel& target)
    : NeuralDrafter(
          [&executor = model->executor](const Batch& batch) { return executor.run(batch); },
          std::min(model->info.vocabulary, target.info.vocabulary),
          head_share(model->footprint.head_bytes, target)),
      model_(std::move(model)),
      kv_cache_(model_->footprint.pools, model_->memory.context) {}

/// Commits the draft tokens that turned out right, and what the prefix cache has. It leaves at
/// least the last token to be run.
ModelDrafter::Sequence& ModelDrafter::sequence_of(const Request& request) {
  const auto [found, is_new] = sequences_.try_emplace(&request, Sequence{kv_cache_.start()});
  Sequence& own = found->second;
  if (request.draft.depth() > 0) return own;
  if (own.tokens.empty()) {
    own.tokens.reserve(request.length());
    kv_cache_.match_prefix(own.kv, request.tokens);
    own.tokens.assign(request.tokens.begin(), request.tokens.begin() + own.kv.length);
  }
  const auto wrong =
      std::mismatch(own.tokens.begin() + own.kv.length, own.tokens.end(),
                    request.tokens.begin() + own.kv.length, request.tokens.end() - 1);
  own.tokens.erase(wrong.first, own.tokens.end());
  kv_cache_.commit(own.kv, std::ssize(own.tokens) - own.kv.length);
  return own;
}

/// Adds to the batch what the cache lacks of the request and its trunk, up to `end`, if it has
/// room.
bool ModelDrafter::add_tokens(const Request& request, Sequence& own, int64_t end, int64_t outputs) {
  if (kv_cache_.reserve(own.kv, end - own.kv.length) < end - own.kv.length) return false;
  const auto id_at = [&](int64_t index) {
    const int64_t token = request.token_at(index);
    return token < model_->info.vocabulary ? token : 0;  // which is only padding
  };
  std::vector<int64_t> ids;
  for (int64_t index = std::ssize(own.tokens); index < end; ++index) ids.push_back(id_at(index));
  batch_.add(ids, std::ssize(own.tokens), own.kv.pages, outputs);
  batch_.recall(id_at);
  own.tokens.reserve(std::bit_ceil<size_t>(end));
  return true;
}

void ModelDrafter::extend(Requests requests) {
  const auto note = [](const Request& request, Sequence& own, int64_t end) {
    while (std::ssize(own.tokens) < end)
      own.tokens.push_back(request.token_at(std::ssize(own.tokens)));
  };
  const auto end_of = [](const Request& request) {
    return request.length() + request.draft.depth();
  };
  constexpr int64_t kUsual = 2;  // tokens that it lacks, once a whole draft has been accepted
  std::vector<Request*> asking;
  for (Request* request : requests) {
    if (end_of(*request) > model_->info.context) continue;
    Sequence& own = sequence_of(*request);
    while (end_of(*request) - std::ssize(own.tokens) > kUsual) {
      const int64_t end = std::min(own.kv.length + kCatchUpChunk, request->length() - 1);
      batch_.clear();
      if (!add_tokens(*request, own, end, 0)) break;
      run({});
      note(*request, own, end);
      kv_cache_.commit(own.kv, end - own.kv.length);
      kv_cache_.share_prefix(own.kv, own.tokens);
    }
    if (end_of(*request) - std::ssize(own.tokens) <= kUsual) asking.push_back(request);
  }
  batch_.clear();
  std::erase_if(asking, [&](Request* request) {
    return !add_tokens(*request, sequences_.at(request), end_of(*request), 1);
  });
  if (asking.empty()) return;
  run(asking);
  for (size_t index = 0; index < asking.size(); ++index) {
    note(*asking[index], sequences_.at(asking[index]), batch_.sequences[index].indices().end);
  }
}

void ModelDrafter::forget(const Request& request) noexcept {
  const auto node = sequences_.extract(&request);
  if (!node) return;
  kv_cache_.share_prefix(node.mapped().kv, node.mapped().tokens);
  kv_cache_.release(node.mapped().kv);
}

double ModelDrafter::seconds_to_catch_up(const Request& request) const {
  if (request.length() >= model_->info.context) return INFINITY;
  const auto found = sequences_.find(&request);
  const int64_t known = found == sequences_.end() ? 0 : std::ssize(found->second.tokens);
  const int64_t missing = std::max<int64_t>(request.length() - known, 1);
  const int64_t chunks = ceil_div(missing, kCatchUpChunk);
  return static_cast<double>(chunks) * costs_.seconds(missing / chunks) - costs_.seconds(1);
}

HeadDrafter::HeadDrafter(const LoadedModel& model, KvCacheManager& kv_cache, Run run)
    : NeuralDrafter(std::move(run), model.info.vocabulary,
                    head_share(model.footprint.draft_head_bytes, model)),
      kv_cache_(kv_cache),
      width_(model.model.width()),
      has_cache_(model.model.draft_head && model.model.draft_head->has_cache) {
  batch_.for_draft_head = batch_.wants_hidden = true;
}

void HeadDrafter::extend(Requests requests) {
  batch_.clear();
  std::vector<Request*> asking;
  for (Request* request : requests) {
    const int64_t depth = request->draft.depth();
    const int64_t ahead = has_cache_ ? depth : 0;
    if (kv_cache_.reserve(request->kv, ahead + 1) <= ahead) continue;
    const int64_t token = request->token_at(request->kv.length + depth);
    batch_.add({&token, 1}, request->kv.length + ahead, request->kv.pages, 1);
    request->images.apply(batch_);
    const std::vector<float>& before = depth == 0 ? request->hidden : hidden_.at(request);
    batch_.previous.insert(batch_.previous.end(), before.begin(), before.end());
    asking.push_back(request);
  }
  if (asking.empty()) return;
  for (std::span hidden = run(asking); const Request* request : asking) {
    hidden_[request].assign(hidden.begin(), hidden.begin() + width_);
    hidden = hidden.subspan(width_);
  }
}

}  // namespace foveal::engine
