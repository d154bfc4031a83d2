// Choosing experts, grouping the choices, and mixing their results.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/grids.cuh"
#include "backends/cuda/model/kernels.hpp"

namespace foveal::cuda {
namespace {

struct Ranking {
  float sums[kWarps];  // for block_sum()
  float scores[kMostExperts], ranks[kMostExperts];
  float others[kMostExperts];  // the ranks of the groups, and then the weights
};

/// How many beat this one, where the first among equals wins. No rank is NaN.
FOVEAL_DEVICE int place_of(int own, const float* ranks, int count) {
  int place = 0;
  for (int other = 0; other < count; ++other) {
    place += ranks[other] > ranks[own] || (ranks[other] == ranks[own] && other < own);
  }
  return place;
}

FOVEAL_DEVICE void score_experts(const RouteArguments& given, Ranking& ranking) {
  const int count = given.logits.size;
  const float* logits = &as<float>(row_of(given.logits, 0, 0, block_index()));
  float top = -INFINITY;
  for (int expert = 0; expert < count; ++expert) top = fmaxf(top, logits[expert]);
  float total = 0;
  for (int expert = thread_index(); expert < count; expert += kThreads) {
    total += expf(logits[expert] - top);
  }
  total = block_sum(total);
  for (int expert = thread_index(); expert < count; expert += kThreads) {
    const float logit = logits[expert];
    const float score = given.scoring == Routing::kSoftmax ? expf(logit - top) / total
                        : given.scoring == Routing::kSigmoid
                            ? 1 / (1 + expf(-logit))
                            : sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
    ranking.scores[expert] = score;
    ranking.ranks[expert] = fmaxf(score + (given.bias ? given.bias[expert] : 0), -FLT_MAX);
  }
  sync_block();
}

FOVEAL_DEVICE void drop_groups(const RouteArguments& given, Ranking& ranking) {
  const int size = given.logits.size / given.groups;
  for (int group = thread_index(); group < given.groups; group += kThreads) {
    float best = -INFINITY;
    float second = -INFINITY;
    for (int expert = group * size; expert < (group + 1) * size; ++expert) {
      second = fmaxf(second, fminf(best, ranking.ranks[expert]));
      best = fmaxf(best, ranking.ranks[expert]);
    }
    ranking.others[group] = given.bias && size > 1 ? best + second : best;
  }
  sync_block();
  for (int expert = thread_index(); expert < given.logits.size; expert += kThreads) {
    if (place_of(expert / size, ranking.others, given.groups) >= given.kept_groups) {
      ranking.ranks[expert] = -INFINITY;
    }
  }
  sync_block();
}

/// A block for each token.
FOVEAL_KERNEL void route(FOVEAL_ARGUMENTS RouteArguments given) {
  auto& ranking = as<Ranking>(shared_memory());
  score_experts(given, ranking);
  if (given.kept_groups < given.groups) drop_groups(given, ranking);
  Choice* choices = given.choices + block_index() * given.chosen;
  for (int own = thread_index(); own < given.logits.size; own += kThreads) {
    const int place = given.fixed ? own : place_of(own, ranking.ranks, given.logits.size);
    if (place >= given.chosen) continue;
    const int expert = given.fixed ? given.fixed[block_index() * given.chosen + place] : own;
    choices[place].expert = expert;
    ranking.others[place] = ranking.scores[expert];
  }
  sync_block();
  float total = 1e-20F;
  for (int place = 0; place < given.chosen; ++place) total += ranking.others[place];
  for (int place = thread_index(); place < given.chosen; place += kThreads) {
    choices[place].weight = ranking.others[place] * given.scale / (given.normalized ? total : 1);
    if (given.expert_scales) choices[place].weight *= given.expert_scales[choices[place].expert];
  }
}

/// One block, with a thread for each expert.
FOVEAL_KERNEL void group(FOVEAL_ARGUMENTS GroupArguments given) {
  int* counts = &as<int>(shared_memory());
  for (int job = thread_index(); job < given.job_count; job += kThreads) given.jobs[job] = {};
  for (int expert = thread_index(); expert < given.experts; expert += kThreads) {
    int count = 0;
    for (int choice = 0; choice < given.choice_count; ++choice) {
      count += given.choices[choice].expert == expert;
    }
    counts[expert] = count;
  }
  sync_block();
  for (int expert = thread_index(); expert < given.experts; expert += kThreads) {
    if (counts[expert] == 0) continue;
    int row = 0;
    Job* job = given.jobs;
    for (int earlier = 0; earlier < expert; ++earlier) {
      row += counts[earlier];
      job += (counts[earlier] + given.job_rows - 1) / given.job_rows;
    }
    for (int left = counts[expert]; left > 0; left -= given.job_rows) {
      *job++ = {expert, row + counts[expert] - left, left < given.job_rows ? left : given.job_rows};
    }
    for (int choice = 0; choice < given.choice_count; ++choice) {
      if (given.choices[choice].expert == expert) given.order[row++] = choice;
    }
  }
}

FOVEAL_KERNEL void mix(FOVEAL_ARGUMENTS MixArguments given) {
  const int64_t token = global_thread() / given.out.size;
  const auto feature = static_cast<int>(global_thread() % given.out.size);
  if (token >= given.tokens) return;
  float* out = &as<float>(row_of(given.out, 0, 0, token)) + feature;
  float sum = *out;
  for (int64_t choice = token * given.chosen; choice < (token + 1) * given.chosen; ++choice) {
    sum += given.choices[choice].weight *
           read(given.results, row_of(given.results, 0, 0, choice), feature);
  }
  *out = sum;
}

}  // namespace

void run_route(const RouteArguments& arguments, void* stream) {
  launch(route, {arguments.tokens, stream, sizeof(Ranking)}, arguments);
}

void run_group(const GroupArguments& arguments, void* stream) {
  launch(group, {1, stream, int64_t{4} * arguments.experts}, arguments);
}

void run_mix(const MixArguments& arguments, void* stream) {
  launch(mix, threads_for(int64_t{arguments.tokens} * arguments.out.size, stream), arguments);
}

}  // namespace foveal::cuda
