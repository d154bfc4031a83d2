#include "engine/request.hpp"

#include <cmath>

namespace foveal::engine {

Request::Request(Generation generation, int64_t context, Allocation allocation)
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
      kv(std::move(allocation)) {}

void Request::report_prompt(std::span<const float> logits, Progress& progress) {
  const int64_t index = unreported.begin++;
  if (index >= logits_from)
    progress.logits.insert(progress.logits.end(), logits.begin(), logits.end());
  if (!scores_prompt || index + 1 == prompt_length) return;
  progress.scores.push_back(score_of(tokens[index + 1], logits, scores.value_or(0)));
  if (std::isnan(progress.scores.back().logprob)) progress.finish = Finish::kNotFinite;
}

void Request::take_token(std::span<float> logits, Progress& progress) {
  if (has_completion() && length() > logits_from)
    progress.logits.assign(logits.begin(), logits.end());
  std::vector<float> unbiased;
  if (scores) unbiased.assign(logits.begin(), logits.end());
  progress.token = is_forced() ? sampler.force(forced_tokens[length() - prompt_length], logits)
                               : sampler.next(logits);
  if (!progress.token) {
    progress.finish = Finish::kNotFinite;
    return;
  }
  const int64_t token = *progress.token;
  if (scores) progress.scores.push_back(score_of(token, unbiased, *scores));
  tokens.push_back(token);
  if (length() == limit) progress.finish = Finish::kLength;
  if (std::ranges::count(end_tokens, token) > 0) progress.finish = Finish::kStop;
}

}  // namespace foveal::engine
