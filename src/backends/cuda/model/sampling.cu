// Sampling. A first kernel sums up chunks of logits, and in the second a block chooses a row's
// token.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/grids.cuh"
#include "backends/cuda/model/kernels.hpp"

namespace foveal::cuda {
namespace {

struct Best {
  FOVEAL_DEVICE void consider(float other, int its_token) {
    if (other > value) *this = {other, its_token};
  }

  float value = -INFINITY;
  int token = 0;
};

/// Keeps the tokens that rank before one with this logit and this id.
struct Cut {
  float logit;
  int token;
};

struct Row {
  FOVEAL_DEVICE Row(const DrawArguments& given, int64_t number)
      : draw(given.draws[number]),
        logits(given.logits + number * given.vocabulary),
        chunks(given.chunks + number * given.chunk_count),
        size(given.vocabulary) {}

  FOVEAL_DEVICE int end_of(int chunk) const { return smaller((chunk + 1) * Draws::kChunk, size); }
  FOVEAL_DEVICE bool keeps(Cut cut, int token) const {
    return logits[token] > cut.logit || (logits[token] == cut.logit && token < cut.token);
  }
  FOVEAL_DEVICE float weight_of(float logit, float top) const {
    return power_of_two((logit - top) * draw.rate);
  }
  /// With the Gumbel noise of cpu/ops/logit_kernels.cpp.
  FOVEAL_DEVICE float score_of(int token, float top) const {
    uint32_t bits = token + draw.key[0];
    bits = (bits ^ bits >> 16) * 0x21f0aaadU + draw.key[1];
    bits = (bits ^ bits >> 15) * 0x735a2d97U;
    const float uniform = (static_cast<float>((bits ^ bits >> 15) >> 1) + 0.5F) * 0x1p-31F;
    return (logits[token] - top) * draw.rate - log2f(-log1pf(-fminf(uniform, 0x1.fffffep-1F)));
  }

  const Draw draw;
  float* logits;
  LogitChunk* chunks;
  int size;
};

FOVEAL_DEVICE void apply_edits(const LogitEdit* edits, const Row& row, int first, int end) {
  int number = row.draw.first_edit;
  for (int high = row.draw.end_edit; number < high;) {
    const int middle = (number + high) / 2;
    if (edits[middle].token < first) {
      number = middle + 1;
    } else {
      high = middle;
    }
  }
  for (; number < row.draw.end_edit && edits[number].token < end; ++number) {
    const LogitEdit edit = edits[number];
    const float logit = row.logits[edit.token] + edit.bias;
    row.logits[edit.token] =
        (logit < 0 ? logit * edit.repetition : logit / edit.repetition) - edit.penalty;
  }
}

/// A thread for each chunk.
FOVEAL_KERNEL void summarize_logits(FOVEAL_ARGUMENTS DrawArguments given) {
  if (global_thread() / given.chunk_count >= given.rows) return;
  const Row row(given, global_thread() / given.chunk_count);
  const auto chunk = static_cast<int>(global_thread() % given.chunk_count);
  const int first = chunk * Draws::kChunk;
  const int end = row.end_of(chunk);
  for (int token = first; token < end && given.cap != 0; ++token) {
    row.logits[token] = given.cap * tanhf(row.logits[token] / given.cap);
  }
  apply_edits(given.edits, row, first, end);

  Best top{.token = first};
  for (int token = first; token < end; ++token) {
    top.consider(row.logits[token] <= FLT_MAX ? row.logits[token] : INFINITY, token);
  }
  Best drawn{.token = first};
  float weight = 0;
  for (int token = first; token < end && row.draw.rate > 0 && top.value > -INFINITY; ++token) {
    weight += row.weight_of(row.logits[token], top.value);
    drawn.consider(row.score_of(token, top.value), token);
  }
  row.chunks[chunk] = {top.value, weight, top.token, drawn.token};
}

FOVEAL_DEVICE float sum_of_all(float own) {
  sync_block();
  return block_sum(own);
}

FOVEAL_DEVICE float max_of_all(float own) {
  auto* maxima = reinterpret_cast<float*>(shared_memory());
  own = warp_max(own);
  sync_block();
  if (lane() == 0) maxima[thread_index() / 32] = own;
  sync_block();
  return fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3]));
}

/// Among equals, the lowest token.
FOVEAL_DEVICE Best best_of_all(Best own) {
  const float most = max_of_all(own.value);
  const float negated = max_of_all(own.value == most ? -static_cast<float>(own.token) : -INFINITY);
  return {most, static_cast<int>(-negated)};
}

/// A token that top-k or top-p excludes is the next cut, and the same noise draws again.
class Chooser : Row {
 public:
  FOVEAL_DEVICE explicit Chooser(const DrawArguments& given)
      : Row(given, block_index()), chunk_count_(given.chunk_count) {
    for (int chunk = thread_index(); chunk < chunk_count_; chunk += kThreads) {
      top_.consider(chunks[chunk].top, chunks[chunk].likeliest);
    }
    top_ = best_of_all(top_);
  }

  FOVEAL_DEVICE int choose() const {
    if (fabsf(top_.value) > FLT_MAX) return -1;
    if (draw.rate == 0) return top_.token;
    float least = top_.value - 64 / draw.rate;
    const float nucleus = draw.top_p * weigh_top_k(least);
    int token = draw_within({fmaxf(least, top_.value - draw.depth), INT32_MAX});
    while (token != top_.token && (draw.top_k < size || draw.top_p < 1)) {
      const Cut cut{logits[token], token};
      const Share likelier = measure(cut);
      if (likelier.tokens < static_cast<float>(draw.top_k) &&
          (draw.top_p == 1 || likelier.weight < nucleus))
        break;
      token = draw_within(cut);
    }
    return token;
  }

 private:
  struct Share {
    float tokens = 0, weight = 0;
  };

  FOVEAL_DEVICE Share measure(Cut cut) const {
    Share own;
    for (int chunk = thread_index(); chunk < chunk_count_; chunk += kThreads) {
      if (chunks[chunk].top < cut.logit) continue;
      for (int token = chunk * Draws::kChunk; token < end_of(chunk); ++token) {
        if (keeps(cut, token))
          own = {own.tokens + 1, own.weight + weight_of(logits[token], top_.value)};
      }
    }
    return {sum_of_all(own.tokens), sum_of_all(own.weight)};
  }

  FOVEAL_DEVICE int draw_within(Cut cut) const {
    Best best;
    for (int chunk = thread_index(); chunk < chunk_count_; chunk += kThreads) {
      if (chunks[chunk].top < cut.logit) continue;
      const int drawn = chunks[chunk].drawn;
      const bool stands = keeps(cut, drawn);
      const int end = stands ? drawn + 1 : end_of(chunk);
      for (int token = stands ? drawn : chunk * Draws::kChunk; token < end; ++token) {
        if (keeps(cut, token)) best.consider(score_of(token, top_.value), token);
      }
    }
    return best_of_all(best).token;
  }

  /// Raises `low` as far as none of them is below it. Few chunks reach the first pivots.
  FOVEAL_DEVICE float weigh_top_k(float& low) const {
    if (draw.top_k >= size) {
      float weight = 0;
      for (int chunk = thread_index(); chunk < chunk_count_; chunk += kThreads) {
        weight += chunks[chunk].weight * weight_of(chunks[chunk].top, top_.value);
      }
      return sum_of_all(weight);
    }
    const auto count = static_cast<float>(draw.top_k);
    float high = top_.value;
    Share above;
    for (float reach = 1; above.tokens < count && (high - low) * draw.rate > 1e-6F; reach *= 2) {
      const float pivot = fmaxf(high - reach, (low + high) / 2);
      if (pivot <= low || pivot >= high) break;
      const Share found = measure({pivot, 0});
      (found.tokens > count ? low : high) = pivot;
      if (found.tokens <= count) above = found;
    }
    if (above.tokens == count) low = high;
    return above.weight + (count - above.tokens) * weight_of(high, top_.value);
  }

  int chunk_count_;
  Best top_;
};

FOVEAL_KERNEL void choose_token(FOVEAL_ARGUMENTS DrawArguments given) {
  const int token = Chooser(given).choose();
  if (thread_index() == 0) given.out[block_index()] = static_cast<float>(token);
}

}  // namespace

void run_draw(const DrawArguments& arguments, void* stream) {
  launch(summarize_logits, threads_for(int64_t{arguments.rows} * arguments.chunk_count, stream),
         arguments);
  launch(choose_token, {arguments.rows, stream, 4 * kWarps}, arguments);
}

}  // namespace foveal::cuda
