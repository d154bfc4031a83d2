/* One decode step for two requests over a paged cache. With zero queries, every key weighs the
 * same, so each result is the mean of its request's values. */
#include <foveal/foveal.h>
#include <stdio.h>

#define LIST(length, ...)                                                                       \
  FOVEAL_NEW(foveal_tensor, .data = (int32_t[]){__VA_ARGS__}, .dtype = FOVEAL_INT32, .rank = 1, \
             .shape = {length})

int main(void) {
  float cache[3][2] = {{5, 6}, {3, 0}, {1, 2}}; /* [pages, page size] */
  float q[2] = {0};
  float out[2];

  /* Request 0 has three tokens in pages 2 and 1; request 1 has two in page 0. */
  const foveal_keys* pages =
      FOVEAL_NEW(foveal_keys, .indptr = LIST(3, 0, 2, 3), .indices = LIST(3, 2, 1, 0),
                 .last_page_lengths = LIST(2, 1, 2), .page_size = 2);
  const foveal_batch* batch =
      FOVEAL_NEW(foveal_batch, .query_indptr = LIST(3, 0, 1, 2), .keys = pages, .query_heads = 1,
                 .kv_heads = 1, .head_size = 1);
  const foveal_tensor* kv =
      FOVEAL_NEW(foveal_tensor, .data = cache, .rank = 4, .shape = {3, 2, 1, 1});
  const foveal_attention_tensors* tensors =
      FOVEAL_NEW(foveal_attention_tensors, .k = kv, .v = kv,
                 .q = FOVEAL_NEW(foveal_tensor, .data = q, .rank = 3, .shape = {2, 1, 1}),
                 .out = FOVEAL_NEW(foveal_tensor, .data = out, .rank = 3, .shape = {2, 1, 1}));

  foveal_plan* plan = NULL;
  foveal_status status = foveal_plan_create(batch, NULL, NULL, &plan);
  if (status == FOVEAL_OK) status = foveal_plan_run(plan, tensors, NULL);
  foveal_plan_destroy(plan);
  if (status != FOVEAL_OK) {
    fprintf(stderr, "%s\n", foveal_last_error());
    return 1;
  }
  printf("%.2f %.2f\n", out[0], out[1]);
  return 0;
}
