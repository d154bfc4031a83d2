#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "foveal/foveal.h"

namespace {

foveal_tensor tensor(void* data, int32_t dtype, std::initializer_list<int64_t> shape) {
  foveal_tensor made{sizeof(made), data, dtype, FOVEAL_CPU, static_cast<int32_t>(shape.size())};
  std::ranges::copy(shape, made.shape);
  return made;
}

bool error_has(std::string_view words) {
  return std::string_view(foveal_last_error()).find(words) != std::string_view::npos;
}

/// One query of zeros over the values 1, 2 and 6.
class CInterface : public testing::Test {
 protected:
  float zero = 0;
  float values[3] = {1, 2, 6};
  float result = -1;
  foveal_tensor q = tensor(&zero, FOVEAL_FLOAT32, {1, 1, 1, 1});
  foveal_tensor kv = tensor(values, FOVEAL_FLOAT32, {1, 1, 3, 1});
  foveal_tensor out = tensor(&result, FOVEAL_FLOAT32, {1, 1, 1, 1});
  foveal_attention_tensors tensors{sizeof(tensors), &q, &kv, &kv, &out};
};

TEST_F(CInterface, DenseAttentionWithOptions) {
  const int64_t left = 1;
  const foveal_options options{.size = sizeof(options), .window_left = &left};
  tensors.v_scale = 2;
  ASSERT_EQ(foveal_attention(&tensors, &options, nullptr, nullptr), FOVEAL_OK);
  EXPECT_EQ(result, 8);
}

TEST_F(CInterface, TheIndexerFeedsAttention) {
  float one = 1;
  int32_t chosen[2] = {};
  const foveal_tensor query = tensor(&one, FOVEAL_FLOAT32, {1, 1, 1, 1});
  const foveal_tensor lists = tensor(chosen, FOVEAL_INT32, {1, 1, 1, 2});
  const foveal_indexer_tensors indexer{sizeof(indexer), &query, &kv, nullptr, &lists};
  ASSERT_EQ(foveal_select_keys(&indexer, nullptr, nullptr, nullptr), FOVEAL_OK);
  tensors.key_indices = &lists;
  ASSERT_EQ(foveal_attention(&tensors, nullptr, nullptr, nullptr), FOVEAL_OK);
  EXPECT_EQ(result, 4);
  chosen[0] = 3;
  EXPECT_EQ(foveal_attention(&tensors, nullptr, nullptr, nullptr), FOVEAL_INVALID_ARGUMENT);
}

TEST_F(CInterface, ErrorsHaveAStatusAndText) {
  const auto call = [&] { return foveal_attention(&tensors, nullptr, nullptr, nullptr); };
  kv.dtype = 99;
  EXPECT_EQ(call(), FOVEAL_UNSUPPORTED_TYPE);
  EXPECT_TRUE(error_has("k has type unknown type 99"));
  kv.dtype = FOVEAL_FLOAT32;
  kv.device = FOVEAL_CUDA;
  EXPECT_EQ(call(), FOVEAL_INVALID_ARGUMENT);
  EXPECT_TRUE(error_has("k is on device cuda"));
  tensors.q = nullptr;
  EXPECT_EQ(call(), FOVEAL_INVALID_ARGUMENT);
  EXPECT_TRUE(error_has("q is null"));
  tensors.size = 0;
  EXPECT_EQ(call(), FOVEAL_INVALID_ARGUMENT);
  EXPECT_TRUE(error_has("tensors.size is 0"));
  EXPECT_EQ(result, -1);
}

TEST_F(CInterface, TakesALaterStructWhoseNewFieldsAreZero) {
  struct {
    foveal_options options;
    int64_t added;
  } later{{sizeof(later)}, 0};
  EXPECT_EQ(foveal_attention(&tensors, &later.options, nullptr, nullptr), FOVEAL_OK);
  later.added = 1;
  EXPECT_EQ(foveal_attention(&tensors, &later.options, nullptr, nullptr), FOVEAL_INVALID_ARGUMENT);
}

TEST_F(CInterface, PlanWithAPrefixAndAWorkspace) {
  int32_t offsets[] = {0, 1, 3};
  const foveal_tensor first = tensor(offsets, FOVEAL_INT32, {2});
  const foveal_tensor rest = tensor(offsets + 1, FOVEAL_INT32, {2});
  const foveal_keys shared{sizeof(shared), &first};
  const foveal_keys own{sizeof(own), &rest};
  const foveal_shared_prefix prefix{sizeof(prefix), &first, &shared};
  const foveal_batch batch{sizeof(batch), &first, &own, &prefix, FOVEAL_HND, 1, 1, 1};
  foveal_plan* plan = nullptr;
  ASSERT_EQ(foveal_plan_create(&batch, nullptr, nullptr, &plan), FOVEAL_OK);
  q.rank = out.rank = 3;
  kv = tensor(values, FOVEAL_FLOAT32, {1, 3, 1});

  size_t bytes = 0;
  EXPECT_EQ(foveal_plan_workspace_bytes(plan, &bytes), FOVEAL_OK);
  std::vector<char> memory(bytes);
  foveal_execution execution{sizeof(execution), memory.data(), bytes - 1};
  EXPECT_EQ(foveal_plan_run(plan, &tensors, &execution), FOVEAL_INVALID_ARGUMENT);
  execution.workspace_bytes = bytes;
  EXPECT_EQ(foveal_plan_run(plan, &tensors, &execution), FOVEAL_OK);
  EXPECT_FLOAT_EQ(result, 3);

  foveal_work_item items[2] = {{sizeof(foveal_work_item)}};
  size_t count = 0;
  EXPECT_EQ(foveal_plan_work_items(plan, items, 2, &count), FOVEAL_OK);
  EXPECT_EQ(std::tuple(count, items[0].keys, items[1].keys), std::tuple(2, 1, 2));
  foveal_plan_destroy(plan);
}

TEST_F(CInterface, SmallOps) {
  uint8_t tile = 9;
  const foveal_tensor tiles = tensor(&tile, FOVEAL_UINT8, {1, 1, 1, 1});
  EXPECT_EQ(foveal_classify_mask(&kv, &tiles, nullptr), FOVEAL_OK);
  EXPECT_EQ(tile, 1);

  float merged_lse = 0;
  const foveal_tensor part = tensor(values + 2, FOVEAL_FLOAT32, {1, 1, 1, 1});
  const foveal_tensor lse = tensor(&zero, FOVEAL_FLOAT32, {1, 1, 1});
  const foveal_tensor out_lse = tensor(&merged_lse, FOVEAL_FLOAT32, {1, 1, 1});
  const foveal_state state{sizeof(state), &part, &lse};
  const foveal_state merged{sizeof(merged), &out, &out_lse};
  const foveal_state* states[] = {&state, &state};
  EXPECT_EQ(foveal_merge_states(states, 2, &merged, nullptr), FOVEAL_OK);
  EXPECT_FLOAT_EQ(merged_lse, std::log(2.0F));
  EXPECT_EQ(foveal_softcap(&out, 4, &out, nullptr), FOVEAL_OK);
  EXPECT_FLOAT_EQ(result, 4 * std::tanh(1.5F));

  int32_t offsets[] = {0, 1};
  float other[3] = {};
  const foveal_tensor indptr = tensor(offsets, FOVEAL_INT32, {2});
  const foveal_tensor one = tensor(offsets + 1, FOVEAL_INT32, {1});
  const foveal_keys pages{sizeof(pages), &indptr, &one, &one, 1};
  const foveal_tensor keys = tensor(values, FOVEAL_FLOAT32, {3, 1, 1});
  const foveal_tensor others = tensor(other, FOVEAL_FLOAT32, {3, 1, 1});
  out.rank = 3;
  const foveal_append_tensors append{sizeof(append), &out, &out, &keys, &others};
  EXPECT_EQ(foveal_append_kv(&append, &indptr, &pages, FOVEAL_NHD, nullptr), FOVEAL_OK);
  EXPECT_EQ(std::pair(values[1], other[1]), std::pair(result, result));
}

}  // namespace
