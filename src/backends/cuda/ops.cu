// The small kernels around attention.
#include <algorithm>
#include <cstring>

#include "backends/cuda/elements.cuh"
#include "backends/cuda/grids.cuh"

namespace foveal::cuda {
namespace {

FOVEAL_DEVICE void move(DType from_type, std::byte* from, DType to_type, std::byte* to,
                        float factor, float cap) {
  if (from_type != to_type || factor != 1 || cap != 0) {
    const float value = read(from_type, from) * factor;
    write(to_type, to, cap == 0 ? value : cap * tanhf(value / cap));
  } else if (to_type == DType::kFloat32 || to_type == DType::kInt32) {
    as<uint32_t>(to) = as<uint32_t>(from);
  } else if (to_type == DType::kFloat16 || to_type == DType::kBfloat16) {
    as<uint16_t>(to) = as<uint16_t>(from);
  } else {
    *to = *from;
  }
}

FOVEAL_KERNEL void convert(FOVEAL_ARGUMENTS ConvertArguments given) {
  const int64_t index = global_thread();
  if (index >= given.elements) return;
  move(given.from.dtype, address_of(given.from, given.from.rank, index), given.to.dtype,
       address_of(given.to, given.to.rank, index), given.factor, given.cap);
}

/// A warp for each head of each token.
FOVEAL_KERNEL void append(FOVEAL_ARGUMENTS AppendArguments given) {
  const int64_t token = global_warp() / given.heads;
  const int64_t head = global_warp() % given.heads;
  if (token >= given.tokens) return;
  const int64_t slot = given.slots[token];
  std::byte* from = row_of(given.source, 0, head, token);
  std::byte* to = row_of(given.cache, slot / given.page_size, head, slot % given.page_size);
  for (int feature = lane(); feature < given.source.size; feature += 32) {
    move(given.source.dtype, from + feature * given.source.strides[3], given.cache.dtype,
         to + feature * given.cache.strides[3], static_cast<float>(given.factor), 0);
  }
}

/// A warp for each tile of 16 queries by 64 keys.
FOVEAL_KERNEL void classify(FOVEAL_ARGUMENTS ClassifyArguments given) {
  const int64_t tile = global_warp();
  if (tile >= given.tile_count) return;
  const Strided& mask = given.mask;
  const int down = mask.rank - 2;
  const int across = mask.rank - 1;
  const int64_t tile_row = tile / given.tiles.shape[across];
  std::byte* matrix = address_of(mask, down, tile_row / given.tiles.shape[down]);
  const int64_t first_query = 16 * (tile_row % given.tiles.shape[down]);
  const int64_t first_key = kTile * (tile % given.tiles.shape[across]);
  bool kept = false;
  bool changed = false;
  for (int place = lane(); place < 16 * kTile; place += 32) {
    const int64_t query = first_query + place / kTile;
    const int64_t key = first_key + place % kTile;
    if (query >= mask.shape[down] || key >= mask.shape[across]) continue;
    const float bias =
        mask_bias(mask.dtype, matrix + query * mask.strides[down] + key * mask.strides[across]);
    kept |= bias != -INFINITY;
    changed |= bias != 0;
  }
  const uint8_t state = !any_in_warp(kept)     ? kTileRemoved
                        : any_in_warp(changed) ? kTileMixed
                                               : kTileZero;
  if (lane() == 0) as<uint8_t>(address_of(given.tiles, given.tiles.rank, tile)) = state;
}

/// A warp for each row. The result may be one of the states, so its log-sum-exp is written last.
FOVEAL_KERNEL void merge(FOVEAL_ARGUMENTS MergeArguments given) {
  const int64_t row = global_warp();
  if (row >= given.rows) return;
  const int axes = given.result.lse.rank;
  const auto lse_of = [&](int64_t index) {
    return as<float>(address_of(given.states[index].lse, axes, row));
  };
  const auto element = [&](const Strided& out, int64_t feature) {
    return address_of(out, axes, row) + feature * out.strides[axes];
  };
  float top = -INFINITY;
  for (int64_t index = 0; index < given.count; ++index) top = fmaxf(top, lse_of(index));
  float total = 0;
  for (int64_t feature = lane(); feature < given.result.out.shape[axes]; feature += 32) {
    float sum = 0;
    total = 0;
    for (int64_t index = 0; index < given.count; ++index) {
      if (lse_of(index) == -INFINITY) continue;
      const Strided& out = given.states[index].out;
      const float share = exponential(lse_of(index) - top);
      total += share;
      sum += share * read(out.dtype, element(out, feature));
    }
    write(given.result.out.dtype, element(given.result.out, feature), total == 0 ? 0 : sum / total);
  }
  sync_warp();
  if (lane() == 0) as<float>(address_of(given.result.lse, axes, row)) = top + logf(total);
}

/// A thread for each feature of each row merges the row's states, in the order of their keys.
FOVEAL_KERNEL void finish(FOVEAL_ARGUMENTS FinishArguments given) {
  const int64_t row = global_thread() / given.out.size;
  const auto feature = static_cast<int>(global_thread() - row * given.out.size);
  const int64_t token = row / given.query_heads;
  const int64_t head = row - token * given.query_heads;
  if (token >= given.tokens) return;
  float top =
      given.sinks.data ? read(given.sinks.dtype, row_of(given.sinks, 0, head, 0)) : -INFINITY;
  float total = top == -INFINITY ? 0 : 1;
  float sum = 0;
  for (int pass = 0; pass < given.passes; ++pass) {
    const gpu::Query& query = given.queries[pass * given.tokens + token];
    for (int64_t index = query.first_state; index < query.first_state + query.states; ++index) {
      const float* state = given.states + (index * given.query_heads + head) * given.state_size;
      const float* totals = state + given.state_size - 4;
      if (totals[1] == 0) continue;
      const float highest = fmaxf(top, totals[0]);
      const float kept = exponential(top - highest);
      const float share = exponential(totals[0] - highest);
      top = highest;
      total = total * kept + totals[1] * share;
      sum = sum * kept + state[feature] * share;
    }
  }
  const int64_t batch = token / given.microbatch_queries;
  const int64_t query = token - batch * given.microbatch_queries;
  write(given.out.dtype, row_of(given.out, batch, head, query) + feature * given.out.strides[3],
        total == 0 ? 0 : sum * (given.scale / total));
  if (given.lse.data && feature == 0)
    as<float>(row_of(given.lse, batch, head, query)) = top + logf(total);
}

template <int kCount>
struct Words {
  uint32_t* to;
  int64_t count;
  uint32_t words[kCount];
};

template <int kCount>
FOVEAL_KERNEL void receive(FOVEAL_ARGUMENTS Words<kCount> given) {
  const int64_t index = global_thread();
  if (index < given.count) given.to[index] = given.words[index];
}

template <int kCount>
void send_in_parts(const uint32_t* host, int64_t count, uint32_t* device, void* stream) {
  for (int64_t done = 0; done < count; done += kCount) {
    Words<kCount> part{device + done, std::min<int64_t>(kCount, count - done)};
    std::memcpy(part.words, host + done, 4 * part.count);
    launch(receive<kCount>, threads_for(part.count, stream), part);
  }
}

}  // namespace

void run_convert(const ConvertArguments& arguments, void* stream) {
  launch(convert, threads_for(arguments.elements, stream), arguments);
}

void run_append(const AppendArguments& arguments, void* stream) {
  launch(append, warps_for(arguments.tokens * arguments.heads, stream), arguments);
}

void run_classify(const ClassifyArguments& arguments, void* stream) {
  launch(classify, warps_for(arguments.tile_count, stream), arguments);
}

void run_merge(const MergeArguments& arguments, void* stream) {
  launch(merge, warps_for(arguments.rows, stream), arguments);
}

void run_finish(const FinishArguments& arguments, void* stream) {
  launch(finish, threads_for(arguments.tokens * arguments.query_heads * arguments.out.size, stream),
         arguments);
}

/// A kernel's arguments may have 32,764 bytes, but fewer launch sooner.
void send_words(const void* host, int64_t bytes, void* device, void* stream) {
  (bytes <= 4000 ? send_in_parts<1000>
                 : send_in_parts<8000>)(static_cast<const uint32_t*>(host), bytes / 4,
                                        static_cast<uint32_t*>(device), stream);
}

}  // namespace foveal::cuda
