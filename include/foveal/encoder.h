/* The C interface to embedding models and rerankers. It mirrors encoder.hpp, and follows the rules
 * of foveal.h. One thread at a time may use an encoder. */
#ifndef FOVEAL_ENCODER_H
#define FOVEAL_ENCODER_H

#include "foveal/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct foveal_encoder foveal_encoder;

typedef struct foveal_encoder_options {
  size_t size;
  bool classify;
  bool exact;
  int32_t quantize;
  const int64_t* yes_and_no; /* two tokens */
  int64_t context;
  const int32_t* device;
} foveal_encoder_options;

/* Its pointers last as long as the encoder. */
typedef struct foveal_encoder_facts {
  size_t size;
  const char* architecture;
  int64_t vocabulary;
  int64_t context;
  int64_t vector_size;
  const char* warning;
} foveal_encoder_facts;

typedef struct foveal_encoder_text {
  size_t size;
  const int64_t* tokens;
  size_t token_count;
  int64_t second_tokens;
  int64_t prompt_tokens;
} foveal_encoder_text;

FOVEAL_API foveal_status foveal_encoder_create(const char* model,
                                               const foveal_encoder_options* options,
                                               foveal_encoder** encoder);
FOVEAL_API void foveal_encoder_destroy(foveal_encoder* encoder);
/* Set facts->size first. */
FOVEAL_API foveal_status foveal_encoder_info(const foveal_encoder* encoder,
                                             foveal_encoder_facts* facts);
/* `vectors` has room for count * vector_size. */
FOVEAL_API foveal_status foveal_encoder_encode(foveal_encoder* encoder,
                                               const foveal_encoder_text* const* texts,
                                               size_t count, float* vectors);

#ifdef __cplusplus
}
#endif

#endif
