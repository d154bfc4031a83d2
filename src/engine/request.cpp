#include "engine/request.hpp"

#include <cmath>

namespace foveal::engine {

Request::Request(Generation generation, int64_t context, Allocation allocation, PromptImages images)
    : sampler(generation),
      tokens(std::move(generation.prompt)),
      prompt_length(length()),
      limit(length() + std::min(generation.max_tokens.value_or(context), context - length())),
      end_tokens(std::move(generation.end_tokens)),
      forced_tokens(std::move(generation.forced_tokens)),
      scores(generation.scores),
      scores_prompt(scores && generation.score_prompt),
      logits_from(generation.logits_from.value_or(kMaxPosition)),
      unreported(Range{logits_from, length()}.hull({0, scores_prompt ? length() - 1 : 0})),
      images(std::move(images)),
      kv(std::move(allocation)) {
  kv.salts = this->images.salts();
}

Request::Accepted Request::take_outputs(int64_t id, int64_t ran, std::span<float> logits,
                                        std::span<float> branches, int64_t vocabulary,
                                        std::vector<Progress>& report) {
  const int64_t outputs = std::ssize(logits) / vocabulary;
  const auto logits_of = [&](int64_t row) { return logits.subspan(row * vocabulary, vocabulary); };
  Progress progress{.id = id};
  for (int64_t row = 0; row < outputs && is_reporting(); ++row) {
    report_prompt(logits_of(row), progress);
    if (progress.finish == Finish::kNone) continue;
    report.push_back({id, 0, {}, progress.finish});
    return {};
  }

  // The rows that may each give a token: that of the last known one, and those of the draft.
  const Range rows{outputs - (length() < limit ? ran - pending() + 1 : 0), outputs};
  if (!has_completion()) computed += ran;
  progress.prefilled = std::min(kv.length + ran, prompt_length);
  progress.cached = std::max<int64_t>(progress.prefilled - computed, 0);
  if (ran == 0 && !awaits_image) progress.finish = Finish::kOutOfMemory;
  if (length() == limit && !is_reporting()) progress.finish = Finish::kLength;
  if (rows.empty()) report.push_back(std::exchange(progress, {}));

  const int64_t known = length();
  draft_tokens += draft.rows();
  std::optional<size_t> branch;
  for (int64_t row = rows.begin; row < rows.end && progress.finish == Finish::kNone && !branch;
       ++row) {
    std::span<float> own = logits_of(row);
    if (const int64_t depth = row - rows.begin - 1;
        depth >= 0 && draft.trunk[depth].id != tokens.back()) {
      const auto leaf = std::ranges::find_if(draft.branches, [&](const Draft::Token& each) {
        return each.depth == depth && each.id == tokens.back();
      });
      if (leaf == draft.branches.end()) break;
      branch = leaf - draft.branches.begin();
      own = branches.subspan(*branch * vocabulary, vocabulary);
    }
    if (row > rows.begin) ++accepted_draft_tokens;
    take_token(own, progress);
    progress.draft_tokens = draft_tokens;
    progress.accepted_draft_tokens = accepted_draft_tokens;
    report.push_back(
        std::exchange(progress, {id, progress.prefilled, {}, progress.finish, progress.cached}));
  }
  return {ran - rows.size() + length() - known, branch};
}

void Request::report_prompt(std::span<const float> logits, Progress& progress) {
  const int64_t index = unreported.begin++;
  if (index >= logits_from)
    progress.logits.insert(progress.logits.end(), logits.begin(), logits.end());
  if (!scores_prompt || index + 1 == prompt_length) return;
  progress.scores.push_back(sampler.score(tokens[index + 1], logits, scores.value_or(0)));
  if (std::isnan(progress.scores.back().logprob)) progress.finish = Finish::kNotFinite;
}

void Request::take_token(std::span<float> logits, Progress& progress) {
  if (has_completion() && length() > logits_from)
    progress.logits.assign(logits.begin(), logits.end());
  std::vector<float> unbiased;
  if (scores && sampler.changes_logits()) unbiased.assign(logits.begin(), logits.end());
  progress.token = is_drawn      ? sampler.take(static_cast<int64_t>(logits[0]))
                   : is_forced() ? sampler.force(forced_tokens[length() - prompt_length], logits)
                                 : sampler.next(logits);
  if (!progress.token) {
    progress.finish = Finish::kNotFinite;
    return;
  }
  const int64_t token = *progress.token;
  if (scores)
    progress.scores.push_back(sampler.score(token, unbiased.empty() ? logits : unbiased, *scores));
  tokens.push_back(token);
  if (length() == limit) progress.finish = Finish::kLength;
  if (std::ranges::count(end_tokens, token) > 0) progress.finish = Finish::kStop;
}

}  // namespace foveal::engine
