// What the attention kernels of a GPU read from their table, as whole words.
#pragma once

#include <cstdint>

namespace foveal::gpu {

/// One workgroup's.
struct Item {
  uint32_t begin, end;                // keys, or places in the list of its one query
  uint32_t shared_begin, shared_end;  // keys that every row sees
  uint32_t first_page;                // in the table
  uint32_t slot_shift;                // from a key to its place in the request's pages
  uint32_t kv_head;
  uint32_t first_row, rows;     // from the request's first token in the microbatch
  uint32_t first_token;         // that token, in the microbatch
  uint32_t batch, first_query;  // likewise, on the axes of the mask
  uint32_t first_state;         // among each token's
  uint32_t resumes;
};

/// One token of one pass.
struct Query {
  uint32_t begin, end;  // keys that it sees
  uint32_t position;    // or the nearest that 31 bits hold
  float farther;        // how far the true one is from that
  uint32_t first_state, states;
};

/// One token of an indexer.
struct Candidates {
  uint32_t begin, end;  // keys
  uint32_t first_page, slot_shift;
  uint32_t batch, query;
};

}  // namespace foveal::gpu
