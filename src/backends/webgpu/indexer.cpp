#include "backends/gpu/candidates.hpp"
#include "backends/webgpu/attention.hpp"
#include "backends/webgpu/launch.hpp"

namespace foveal::webgpu {

void select_keys(const Plan& plan, const Selection& selection) {
  constexpr int kThreads = 256;
  constexpr int64_t kMostMultiplies = int64_t{1} << 35;  // in a submission, which drivers time
  using Access = Launch::Access;
  Queue& queue = Queue::get();
  const int64_t heads = plan.heads.query_heads;
  const gpu::CandidateTable candidates(
      plan, std::min(Queue::scratch_bytes(), 4 * kMostMultiplies / (heads * plan.heads.head_size)));
  const int64_t tokens = std::ssize(candidates.tokens);
  if (tokens == 0) return;

  const gpu::Candidates& last = candidates.tokens.back();
  const auto per_query = [&](const Rows& rows, int64_t count) {
    return tensor_of(rows, last.batch + 1, count, last.query + 1);
  };
  const Tensor keys = cache_of(plan, selection.k);
  const Array scores = queue.scratch(DType::kInt32, {candidates.together, candidates.stride});
  for (int64_t first = 0; first < tokens; first += candidates.together) {
    const int64_t count = std::min(candidates.together, tokens - first);
    std::vector<uint32_t> table = candidates.pages;
    const int64_t records = append_words(std::span(candidates.tokens).subspan(first, count), table);
    const Binding constants = queue.constants(table);
    const auto launch = [&](std::string_view files) {
      Launch made(files, kThreads);
      made.table(constants).given("tokens", records).given("count", selection.count());
      return made;
    };
    launch("candidates score_keys")
        .flag("WEIGHTED", bool{selection.weights})
        .given("heads", heads)
        .given("page_size", std::min<int64_t>(plan.page_size, UINT32_MAX))
        .reads("q", per_query(selection.q, heads))
        .reads("k", keys)
        .reads("weights", per_query(selection.weights, heads), Access::kElements)
        .writes("scores", scores, Access::kElements)
        .run(count * candidates.stride / kThreads);
    launch("candidates select_keys")
        .given("ratio", selection.ratio)
        .reads("scores", scores)
        .writes("out", per_query(selection.out, 1), Access::kElements)
        .run(count);
    queue.submit_unless_held();
  }
}

}  // namespace foveal::webgpu
