/* The C interface to foveal's engine. It mirrors engine.hpp, and follows the rules of foveal.h.
 * One thread at a time may use an engine. */
#ifndef FOVEAL_ENGINE_H
#define FOVEAL_ENGINE_H

#include "foveal/foveal.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct foveal_engine foveal_engine;

enum foveal_quantization { FOVEAL_UNQUANTIZED, FOVEAL_Q8_0, FOVEAL_Q4_K, FOVEAL_ROTATED_INT8 };
enum foveal_finish {
  FOVEAL_UNFINISHED,
  FOVEAL_FINISH_STOP,
  FOVEAL_FINISH_LENGTH,
  FOVEAL_FINISH_NOT_FINITE,
  FOVEAL_FINISH_OUT_OF_MEMORY,
  FOVEAL_FINISH_CANCELLED
};

typedef struct foveal_engine_options {
  size_t size;
  int32_t quantize;
  const int32_t* kv_dtype;
  int64_t context;
  int64_t cache_bytes;
  int64_t ring;
  const int64_t* keep;
  bool deterministic;
  bool lock;
  const int32_t* device;
  const char* const*
      settings; /* more options as "name=value", such as "draft=none"; null ends it */
} foveal_engine_options;

/* Its pointers last as long as the engine. */
typedef struct foveal_model_info {
  size_t size;
  const char* architecture;
  int64_t parameters;
  int64_t vocabulary;
  int64_t context;
  const int64_t* end_tokens;
  size_t end_token_count;
  const struct foveal_sampling* sampling; /* the model's own, to copy and change */
  const char* warning; /* of unused tensors, or of an option with no effect; else empty */
} foveal_model_info;

/* Here zeros are greedy, with no penalty and no cut. */
typedef struct foveal_sampling {
  size_t size;
  double repetition_penalty;
  double presence_penalty;
  double frequency_penalty;
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;
} foveal_sampling;

typedef struct foveal_generation {
  size_t size;
  const int64_t* prompt;
  size_t prompt_count;
  const foveal_sampling* sampling; /* null means the model's own */
  const uint64_t* seed;
  int64_t max_tokens;        /* 0 means until the context is full */
  const int64_t* end_tokens; /* null means the model's own */
  size_t end_token_count;
  const int64_t* bias_tokens; /* whose logits get biases[i] added */
  const double* biases;
  size_t bias_count;
  bool score_prompt;     /* scores also for the prompt, from its second token on */
  const int64_t* scores; /* asks for a score for each new token, with this many of the likeliest */
} foveal_generation;

/* Natural log-probabilities, before any bias or sampling. */
typedef struct foveal_score {
  size_t size;
  float logprob;
  const int64_t* likeliest_tokens; /* the likeliest first */
  const float* likeliest_logprobs;
  size_t likeliest_count;
} foveal_score;

/* Its pointers last as long as the callback. */
typedef struct foveal_progress {
  size_t size;
  int64_t id;
  int64_t prefilled;
  int64_t token; /* -1 if there is none */
  int32_t finish;
  int64_t cached;                    /* of those prefilled, which the prefix cache had */
  const foveal_score* const* scores; /* of the prompt's next tokens, and then of `token` */
  size_t score_count;
} foveal_progress;

/* Returning false cancels that generation. */
typedef bool (*foveal_callback)(const foveal_progress* progress, void* user);

FOVEAL_API foveal_status foveal_engine_create(const char* model,
                                              const foveal_engine_options* options,
                                              foveal_engine** engine);
FOVEAL_API void foveal_engine_destroy(foveal_engine* engine);
/* Set info->size first. */
FOVEAL_API foveal_status foveal_engine_info(const foveal_engine* engine, foveal_model_info* info);

/* Runs one generation to its end. `finish` may be null. */
FOVEAL_API foveal_status foveal_engine_generate(foveal_engine* engine,
                                                const foveal_generation* generation,
                                                foveal_callback callback, void* user,
                                                int32_t* finish);

/* For several at once. A step sets `idle` if no generation was left. */
FOVEAL_API foveal_status foveal_engine_submit(foveal_engine* engine,
                                              const foveal_generation* generation, int64_t* id);
FOVEAL_API foveal_status foveal_engine_step(foveal_engine* engine, foveal_callback callback,
                                            void* user, bool* idle);
FOVEAL_API foveal_status foveal_engine_cancel(foveal_engine* engine, int64_t id);

/* `logits` has room for count * vocabulary. */
FOVEAL_API foveal_status foveal_engine_logits(foveal_engine* engine, const int64_t* tokens,
                                              size_t count, float* logits);

#ifdef __cplusplus
}
#endif

#endif
