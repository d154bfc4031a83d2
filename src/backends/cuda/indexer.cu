// The indexer of sparse attention: scores, and then a radix selection among each token's.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/grids.cuh"

namespace foveal::cuda {
namespace {

constexpr int kHeads = 16;      // whose sums a thread holds
constexpr int kFeatures = 128;  // of those heads, in shared memory at a time

FOVEAL_DEVICE uint32_t in_order(float score) {
  uint32_t bits;
  memcpy(&bits, &score, sizeof(bits));
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

/// A thread for each key of each token.
FOVEAL_KERNEL void score_keys(FOVEAL_ARGUMENTS SelectArguments given) {
  const gpu::Candidates token = given.tokens[global_thread() / given.stride];
  const int64_t size = token.end - token.begin;
  const int64_t own = global_thread() % given.stride;
  if (size <= given.count || own - thread_index() >= size) return;
  const uint32_t place = token.begin + (own < size ? own : 0) + token.slot_shift;
  std::byte* key = row_of(given.k, given.pages[token.first_page + place / given.page_size], 0,
                          place % given.page_size);
  auto& queries = as<float[kFeatures][kHeads]>(shared_memory());
  float score = 0;
  for (int first_head = 0; first_head < given.heads; first_head += kHeads) {
    float dots[kHeads] = {};
    for (int first = 0; first < given.k.size; first += kFeatures) {
      const int features = given.k.size - first < kFeatures ? given.k.size - first : kFeatures;
      sync_block();
      for (int index = thread_index(); index < features * kHeads; index += kThreads) {
        const int head = first_head + index % kHeads;
        queries[index / kHeads][index % kHeads] =
            head < given.heads ? read(given.q, row_of(given.q, token.batch, head, token.query),
                                      first + index / kHeads)
                               : 0;
      }
      sync_block();
      for (int feature = 0; feature < features; ++feature) {
        const float value = read(given.k, key, first + feature);
#pragma unroll
        for (int head = 0; head < kHeads; ++head) dots[head] += queries[feature][head] * value;
      }
    }
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (first_head + head >= given.heads) break;
      std::byte* weight = row_of(given.weights, token.batch, first_head + head, token.query);
      score += fmaxf(dots[head], 0) * (given.weights.data ? read(given.weights.dtype, weight) : 1);
    }
  }
  given.scores[global_thread()] = in_order(score);
}

struct Counts {
  int before, total;  // of the threads before this one, and of all
};

FOVEAL_DEVICE Counts count_across_block(int own) {
  auto& counts = as<int[kThreads]>(shared_memory());
  sync_block();
  counts[thread_index()] = own;
  sync_block();
  Counts sums{};
  for (int thread = 0; thread < kThreads; ++thread) {
    sums.before += thread < thread_index() ? counts[thread] : 0;
    sums.total += counts[thread];
  }
  return sums;
}

/// A block for each token finds the least chosen score bit by bit. Each thread then lists a run of
/// neighbouring keys.
FOVEAL_KERNEL void select_keys(FOVEAL_ARGUMENTS SelectArguments given) {
  const gpu::Candidates token = given.tokens[block_index()];
  const uint32_t* scores = given.scores + block_index() * given.stride;
  const int64_t size = token.end - token.begin;
  const bool takes_all = size <= given.count;
  uint32_t least = 0;
  for (uint32_t bit = 1U << 31; bit != 0 && !takes_all; bit /= 2) {
    int count = 0;
    for (int64_t key = thread_index(); key < size; key += kThreads) {
      count += scores[key] >= (least | bit);
    }
    if (count_across_block(count).total >= given.count) least |= bit;
  }

  const int64_t begin = size * thread_index() / kThreads;
  const int64_t end = size * (thread_index() + 1) / kThreads;
  const auto beats = [&](int64_t key) { return takes_all || scores[key] > least; };
  int better = 0;
  int equal = 0;
  for (int64_t key = begin; key < end; ++key) {
    better += beats(key);
    equal += !takes_all && scores[key] == least;
  }
  const Counts winners = count_across_block(better);
  const int room = given.count - winners.total;  // for ties
  int ties = count_across_block(equal).before;
  int place = winners.before + (ties < room ? ties : room);

  std::byte* list = row_of(given.out, token.batch, 0, token.query);
  const auto put = [&](int64_t entry, int64_t index) {
    as<int32_t>(list + entry * given.out.strides[3]) = static_cast<int32_t>(index);
  };
  for (int64_t key = begin; key < end; ++key) {
    if (!beats(key) && (scores[key] != least || ties++ >= room)) continue;
    for (int each = 0; each < given.ratio; ++each) {
      put(place * given.ratio + each, (token.begin + key) * given.ratio + each);
    }
    ++place;
  }
  const int64_t listed = (takes_all ? size : given.count) * given.ratio;
  for (int64_t rest = thread_index(); listed + rest < given.out.size; rest += kThreads) {
    put(listed + rest, rest < given.ratio - 1 ? int64_t{token.end} * given.ratio + rest : -1);
  }
}

}  // namespace

void run_select(const SelectArguments& arguments, void* stream) {
  const int64_t blocks = arguments.token_count * arguments.stride / kThreads;
  launch(score_keys, {blocks, stream, 4 * kFeatures * kHeads}, arguments);
  launch(select_keys, {arguments.token_count, stream, 4 * kThreads}, arguments);
}

}  // namespace foveal::cuda
