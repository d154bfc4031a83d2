/* The C interface to foveal's attention. It mirrors attention.hpp, plan.hpp, ops.hpp and
 * device.hpp, which give the shapes.
 *
 * Start every struct as zeros with `size` set to its sizeof, as FOVEAL_NEW does: zeros mean the
 * defaults, and a null pointer means that an optional argument is absent. No pointer is kept after
 * a call. Any function may be called from several threads at once, also on the same plan.
 *
 * Structs only grow at their ends. The fields that an older caller's struct lacks count as zeros.
 */
#ifndef FOVEAL_H
#define FOVEAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "foveal/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* FOVEAL_NEW(foveal_options, .causal = true) points to a struct that lasts until its block ends. */
#define FOVEAL_NEW(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})

#define FOVEAL_MAX_RANK 8

typedef enum foveal_status {
  FOVEAL_OK = 0,
  FOVEAL_INVALID_ARGUMENT = 1,
  FOVEAL_UNSUPPORTED_TYPE = 2,
  FOVEAL_OUT_OF_MEMORY = 3,
  FOVEAL_UNAVAILABLE = 4,
  FOVEAL_BAD_FILE = 5,
  FOVEAL_INTERRUPTED = 6,
  FOVEAL_INTERNAL_ERROR = 7
} foveal_status;

enum foveal_dtype {
  FOVEAL_FLOAT32,
  FOVEAL_FLOAT16,
  FOVEAL_BFLOAT16,
  FOVEAL_FLOAT8_E4M3,
  FOVEAL_FLOAT8_E5M2,
  FOVEAL_BOOL,
  FOVEAL_UINT8,
  FOVEAL_INT32,
  FOVEAL_INT64,
  FOVEAL_INT8, /* only as the type of an engine's cache, as is the next */
  FOVEAL_INT4
};
enum foveal_device { FOVEAL_CPU, FOVEAL_CUDA, FOVEAL_WEBGPU };
enum foveal_layout { FOVEAL_NHD, FOVEAL_HND };

typedef struct foveal_tensor {
  size_t size;
  void* data; /* written only where the tensor is an output */
  int32_t dtype;
  int32_t device;
  int32_t rank;
  int64_t shape[FOVEAL_MAX_RANK];
  const int64_t* strides; /* in elements; null means row-major */
  int64_t buffer_offset;  /* on WebGPU, where data is a WGPUBuffer: bytes from its start */
} foveal_tensor;

typedef struct foveal_execution {
  size_t size;
  void* workspace; /* for this call alone; if null, each calling thread keeps its own */
  size_t workspace_bytes;
  void* stream;
  void* plan_buffer; /* on CUDA: see foveal_plan_upload */
  size_t plan_buffer_bytes;
} foveal_execution;

/* As DeltaTensors and DeltaOptions in ops.hpp. */
typedef struct foveal_delta_rule {
  size_t size;
  const foveal_tensor *q, *k, *v, *log_decay, *beta, *state, *out;
  const double* scale;
  bool normalize;
} foveal_delta_rule;

typedef struct foveal_rotary {
  size_t size;
  double theta; /* 0 means 10000 */
  double scale; /* 0 means 1 */
  bool interleaved;
  const foveal_tensor* query_offset;
  const foveal_tensor* key_offset;
} foveal_rotary;

typedef struct foveal_options {
  size_t size;
  const double* scale;
  bool causal;
  const int64_t* window_left;
  const int64_t* window_right;
  double softcap; /* 0 means none */
  const foveal_rotary* rotary;
  const foveal_tensor* query_offset;
} foveal_options;

typedef struct foveal_attention_tensors {
  size_t size;
  const foveal_tensor *q, *k, *v, *out;
  const foveal_tensor *lse, *mask, *mask_tiles, *alibi_slopes, *sinks, *q_rope, *k_rope;
  double k_scale, v_scale; /* 0 means 1 */
  const foveal_tensor* key_indices;
} foveal_attention_tensors;

typedef struct foveal_indexer_tensors {
  size_t size;
  const foveal_tensor *q, *k, *weights, *out;
} foveal_indexer_tensors;

/* Paged, or ragged if it has no indices. */
typedef struct foveal_keys {
  size_t size;
  const foveal_tensor *indptr, *indices, *last_page_lengths;
  int64_t page_size;
} foveal_keys;

typedef struct foveal_shared_prefix {
  size_t size;
  const foveal_tensor* request_indptr;
  const foveal_keys* keys;
  const struct foveal_shared_prefix* before; /* the next level outwards */
} foveal_shared_prefix;

typedef struct foveal_batch {
  size_t size;
  const foveal_tensor* query_indptr;
  const foveal_keys* keys;
  const foveal_shared_prefix* prefix; /* the innermost level */
  int32_t layout;
  int64_t query_heads, kv_heads, head_size, value_size, rope_size;
} foveal_batch;

typedef struct foveal_schedule {
  size_t size;
  bool no_split_kv;
  int32_t threads;
  int64_t chunk_size, padded_items;
} foveal_schedule;

typedef struct foveal_work_item {
  size_t size;
  bool valid;
  int64_t level, request, first_head, heads, first_row, rows, first_key, keys;
} foveal_work_item;

typedef struct foveal_append_tensors {
  size_t size;
  const foveal_tensor *k, *v, *k_cache, *v_cache;
  double k_scale, v_scale; /* 0 means 1 */
} foveal_append_tensors;

typedef struct foveal_state {
  size_t size;
  const foveal_tensor *out, *lse;
} foveal_state;

typedef struct foveal_plan foveal_plan;

FOVEAL_API const char* foveal_version(void);
/* The message of the calling thread's latest failure. It lasts until that thread's next one. */
FOVEAL_API const char* foveal_last_error(void);
FOVEAL_API foveal_status foveal_set_threads(int32_t count);

FOVEAL_API foveal_status foveal_attention(const foveal_attention_tensors* tensors,
                                          const foveal_options* options,
                                          const foveal_tensor* key_lengths,
                                          const foveal_execution* execution);
FOVEAL_API foveal_status foveal_select_keys(const foveal_indexer_tensors* tensors,
                                            const foveal_options* options,
                                            const foveal_tensor* key_lengths,
                                            const foveal_execution* execution);

FOVEAL_API foveal_status foveal_plan_create(const foveal_batch* batch,
                                            const foveal_options* options,
                                            const foveal_schedule* schedule, foveal_plan** plan);
FOVEAL_API void foveal_plan_destroy(foveal_plan* plan);
FOVEAL_API foveal_status foveal_plan_workspace_bytes(const foveal_plan* plan, size_t* bytes);
/* Gives the number of work items, and fills in the first `capacity`. Set items[0].size first. */
FOVEAL_API foveal_status foveal_plan_work_items(const foveal_plan* plan, foveal_work_item* items,
                                                size_t capacity, size_t* count);
/* For CUDA graphs, as AttentionPlan::upload. */
FOVEAL_API foveal_status foveal_plan_upload(const foveal_plan* plan,
                                            const foveal_execution* execution);
FOVEAL_API foveal_status foveal_plan_run(const foveal_plan* plan,
                                         const foveal_attention_tensors* tensors,
                                         const foveal_execution* execution);
FOVEAL_API foveal_status foveal_plan_select_keys(const foveal_plan* plan,
                                                 const foveal_indexer_tensors* tensors,
                                                 const foveal_execution* execution);

FOVEAL_API foveal_status foveal_append_kv(const foveal_append_tensors* tensors,
                                          const foveal_tensor* indptr, const foveal_keys* pages,
                                          int32_t layout, const foveal_execution* execution);
FOVEAL_API foveal_status foveal_classify_mask(const foveal_tensor* mask, const foveal_tensor* tiles,
                                              const foveal_execution* execution);
FOVEAL_API foveal_status foveal_merge_states(const foveal_state* const* states, size_t count,
                                             const foveal_state* result,
                                             const foveal_execution* execution);
FOVEAL_API foveal_status foveal_gated_delta_rule(const foveal_delta_rule* rule,
                                                 const foveal_execution* execution);
FOVEAL_API foveal_status foveal_softcap(const foveal_tensor* x, double cap,
                                        const foveal_tensor* out,
                                        const foveal_execution* execution);

/* Gives foveal's WGPUDevice, on which the buffers of tensors must be made. */
FOVEAL_API foveal_status foveal_webgpu_device(void** device);
FOVEAL_API foveal_status foveal_copy(const foveal_tensor* from, const foveal_tensor* to);
FOVEAL_API foveal_status foveal_synchronize(int32_t device);

#ifdef __cplusplus
}
#endif

#endif
