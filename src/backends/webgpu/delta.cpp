#include "backends/webgpu/attention.hpp"

#include "backends/gpu/delta_rounds.hpp"
#include "backends/webgpu/copy.hpp"
#include "backends/webgpu/launch.hpp"

namespace foveal::webgpu {

void apply_delta_rule(const DeltaProblem& problem, bool deterministic) {
  using Access = Launch::Access;
  Queue& queue = Queue::get();
  const Array beside_out = apart_from(problem.v, problem.out);
  const Array v = apart_from(beside_out, problem.states);
  // Something has to be bound as writable, even if no job has a log.
  const Array logs =
      problem.logs.data != nullptr ? Array{problem.logs} : queue.scratch(DType::kFloat32, {4});
  for (const gpu::DeltaRound& round : gpu::rounds_of(problem.jobs, deterministic)) {
    std::vector<uint32_t> words;
    append_words(std::span(round.jobs), words);
    const Binding jobs = queue.constants(words);
    const Array records = queue.scratch(DType::kFloat32, round.shape(problem));
    const int64_t key_quads = round_up(problem.key_size(), 16) / 4;
    const int64_t tasks = std::ssize(round.jobs) * problem.heads();
    Launch("delta_job delta_records", 16, 16)
        .flag("NORMALIZES", problem.normalizes)
        .flag("LOGITS", problem.gates.data != nullptr)
        .flag("ONLY_ADDS", problem.only_adds)
        .flag("TILED", problem.tiled)
        .table(jobs)
        .given("heads", problem.heads())
        .given("key_heads", problem.k.shape[1])
        .given("longest", round.longest)
        .given("key_quads", key_quads)
        .given_float("scale", problem.scale)
        .given_float("epsilon", kDeltaEpsilon)
        .reads("q", problem.q)
        .reads("k", problem.k)
        .reads("log_decay", problem.log_decay, Access::kElements)
        .reads("beta", problem.beta, Access::kElements)
        .reads("gates", problem.gates, Access::kElements)
        .writes("records", records)
        .run(tasks * round.longest);
    if (round.chunked) {
      Launch("delta_job delta_pairs", 16)
          .table(jobs)
          .given("heads", problem.heads())
          .given("longest", round.longest)
          .given("key_quads", key_quads)
          .writes("records", records)
          .run(tasks * round.longest);
    }
    Launch launch = round.chunked ? Launch("delta_job delta_chunk", kDeltaChunk)
                                  : Launch("delta_job delta", 64, 16);
    launch.flag("ONLY_ADDS", problem.only_adds)
        .constant("QUADS", ceil_div(problem.key_size(), 64))
        .table(jobs)
        .given("heads", problem.heads())
        .given("key_quads", key_quads)
        .given("key_size", problem.key_size())
        .reads("records", records)
        .reads("v", v)
        .writes("states", problem.states)
        .writes("logs", logs)
        .writes("out", problem.out)
        .run(tasks * ceil_div(problem.value_size(), 16));
  }
}

}  // namespace foveal::webgpu
