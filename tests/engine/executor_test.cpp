// What a Batch can ask for, each against the same tokens as plain chains.
#include "runtime/executor.hpp"

#include <gtest/gtest.h>

#include <numeric>

#include "engine/loading.hpp"
#include "engine/tiny_model.hpp"
#include "support/allocations.hpp"
#include "support/errors.hpp"

namespace foveal::engine {
namespace {

using Floats = std::vector<float>;
using Ids = std::vector<int64_t>;

class TinyExecutor : public test::TinyModel {
 protected:
  void SetUp() override {
    TinyModel::SetUp();
    model = std::make_unique<LoadedModel>(open_model(folder), EngineOptions{.context = 128});
  }

  Batch chain(const Ids& ids, int64_t outputs, int64_t cached = 0) const {
    Batch batch;
    batch.add(ids, cached, pages, outputs);
    return batch;
  }
  Floats logits(const Batch& batch) const {
    const std::span<float> values = model->executor.run(batch).logits;
    return {values.begin(), values.end()};
  }
  std::span<const float> embedding_of(int64_t id) const {
    return std::span(table).subspan(id * kWidth, kWidth);
  }

  std::unique_ptr<LoadedModel> model;
  std::vector<PageList> pages{{{1, 0}}};
};

TEST_F(TinyExecutor, ABatchAllocatesNothingAfterTheFirst) {
  const Batch batch = chain({1, 2, 3}, 1);
  model->executor.run(batch);
  const test::FailingAllocation trap(0);
  model->executor.run(batch);
  EXPECT_FALSE(trap.sprung());
}

TEST_F(TinyExecutor, EachBranchOfADraftTreeGetsTheBitsOfItsPath) {
  const std::array<Ids, 4> paths{{{7, 8, 9, 4}, {7, 8, 5}, {7, 6}, {7, 6, 2}}};
  Floats wanted;
  for (const Ids& path : paths)
    std::ranges::copy(logits(chain(path, 1)), std::back_inserter(wanted));
  const std::vector<PageList> first{{{2}}}, second{{{3}}};
  Batch tree = chain(paths[0], 1);
  tree.add(Ids{5}, 2, first, 1, 0);
  tree.add(Ids{6, 2}, 1, second, 2, 0);
  EXPECT_EQ(logits(tree), wanted);
}

TEST_F(TinyExecutor, InputEmbeddingsStandInForIds) {
  Batch batch = chain({1, 0, 0, 4, 0}, 5);
  batch.embedded = {{1, 3}, {4, 5}};
  for (const int64_t id : {20, 30, 40}) {
    std::ranges::copy(embedding_of(id), std::back_inserter(batch.embeddings));
  }
  EXPECT_EQ(logits(batch), logits(chain({1, 20, 30, 4, 40}, 5)));
}

TEST_F(TinyExecutor, HiddenStatesAreWhatTheHeadReads) {
  Batch batch = chain({1, 2, 3}, 2);
  EXPECT_TRUE(model->executor.run(batch).hidden.empty());
  batch.wants_hidden = true;
  const auto [values, hidden] = model->executor.run(batch);
  ASSERT_EQ(hidden.size(), 2 * kWidth);
  for (int64_t index = 0; index < 2 * kVocabulary; ++index) {
    const std::span<const float> head = embedding_of(index % kVocabulary);  // which is tied
    const float* row = &hidden[index / kVocabulary * kWidth];
    EXPECT_NEAR(values[index], std::inner_product(head.begin(), head.end(), row, 0.0), 1e-4);
  }
}

TEST_F(TinyExecutor, AnExportedPageResumesInAnotherExecutor) {
  logits(chain(Ids(kPageSize, 3), 0));
  const Floats wanted = logits(chain({4, 5}, 2, kPageSize));
  const Floats page = model->executor.export_page(0, 1);
  model = std::make_unique<LoadedModel>(open_model(folder), EngineOptions{.context = 128});
  pages = {{{0, 1}}};
  EXPECT_NE(logits(chain({4, 5}, 2, kPageSize)), wanted);
  model->executor.import_page(0, 0, page);
  EXPECT_EQ(logits(chain({4, 5}, 2, kPageSize)), wanted);
  EXPECT_TRUE(test::refuses([&] { model->executor.import_page(0, 0, wanted); }, {"bytes"}));
}

TEST_F(TinyExecutor, TheArenaRefusesToOverflow) {
  MemoryPlan memory = model->memory;
  memory.activation_bytes /= 16;
  const Checkpoint checkpoint = open_model(folder);
  const DryRun dry(checkpoint, {});
  Executor cramped(dry.model, dry.placement, memory);
  EXPECT_EQ(cramped.run(chain(Ids(4), 1)).logits.size(), kVocabulary);
  EXPECT_TRUE(test::refuses([&] { cramped.run(chain(Ids(100), 1)); }, {"overflow the arena"}));
}

TEST_F(TinyExecutor, LayersThatDifferInAnythingGetGroupsOfTheirOwn) {
  CacheGroups groups;
  Placer placer(model->placement, nullptr, groups, {});
  std::vector specs(7, AttentionSpec{.heads = {2, 1, 8, 8}, .rope = {{1}}});
  specs[1].rope.frequencies[0] = 2;
  specs[2].scale = 2;
  specs[3].softcap = 2;
  specs[4].window = 2;
  specs[5].heads.query_heads = 4;
  for (const AttentionSpec& spec : specs) EXPECT_EQ(groups.attention.join(spec, placer).key, spec);
  EXPECT_EQ(groups.attention.size(), 6);
  EXPECT_EQ(placer.footprint.pools.size(), 2);
}

}  // namespace
}  // namespace foveal::engine
