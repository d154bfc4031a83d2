// Lays a scenario out in memory, and runs it through the public interface.
#include "attention/scenario.hpp"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <random>

#include "core/arithmetic.hpp"
#include "foveal/ops.hpp"
#include "support/mirror.hpp"

namespace foveal::test {
namespace {

Tensor tokens_first(Tensor tensor) {
  std::swap(tensor.shape[1], tensor.shape[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
  return tensor;
}

struct Place {
  int64_t page;  // or batch entry
  int64_t slot;
};

/// Every array is made as [batch or page, head, token, feature], and then viewed as the front
/// needs.
class Runner {
 public:
  explicit Runner(const Scenario& scenario) : scenario_(scenario), options_(scenario.options) {
    for (const Sequence& sequence : scenario.sequences) {
      inputs_.push_back(scenario.inputs(sequence));
      query_indptr_.push_back(query_indptr_.back() + sequence.queries);
      longest_ = std::max(longest_, sequence.keys);
    }
    places_.resize(inputs_.size());
  }

  std::vector<Outputs> run() {
    const Heads& heads = scenario_.heads;
    const std::vector<int64_t> cache_shape = dense() ? place_dense() : place_batch();
    const std::vector<int64_t> query_shape{
        dense() ? std::ssize(inputs_) : 1, heads.query_heads,
        dense() ? scenario_.sequences[0].queries : query_indptr_.back()};
    const auto queries = [&](int64_t first, int64_t size) {
      return query_view(copy(&Inputs::q, scenario_.q_type, query_shape, first, size));
    };
    const auto keys = [&](Block Inputs::* block, DType dtype, int64_t first, int64_t size) {
      return cache_view(copy(block, dtype, cache_shape, first, size));
    };
    tensors_.q = queries(0, heads.head_size);
    tensors_.k = keys(&Inputs::k, scenario_.k_type, 0, heads.head_size);
    tensors_.v =
        scenario_.latent ? tensors_.k : keys(&Inputs::v, scenario_.v_type, 0, heads.value_size);
    if (heads.rope_size > 0) {
      tensors_.q_rope = queries(heads.head_size, heads.rope_size);
      tensors_.k_rope = keys(&Inputs::k, scenario_.k_type, heads.head_size, heads.rope_size);
    }
    const Array& out = make(scenario_.out_type, query_shape, heads.value_size);
    const Array& lse = make(DType::kFloat32, query_shape, 1);
    tensors_.out = query_view(*out);
    tensors_.lse = query_view(*lse);
    --tensors_.lse->rank;
    if (scenario_.mask) add_mask(query_shape);
    if (scenario_.listed) add_lists(query_shape, *scenario_.listed);
    add_options();

    Mirror mirror;
    for (Tensor* tensor : {&tensors_.q, &tensors_.k, &tensors_.v, &tensors_.out})
      *tensor = mirror(*tensor);
    for (auto* tensor :
         {&tensors_.lse, &tensors_.mask, &tensors_.mask_tiles, &tensors_.alibi_slopes,
          &tensors_.sinks, &tensors_.q_rope, &tensors_.k_rope, &tensors_.key_indices}) {
      mirror.replace(*tensor);
    }
    if (tensors_.mask && tensors_.mask_tiles) classify_mask(*tensors_.mask, *tensors_.mask_tiles);
    if (dense()) {
      foveal::attention(tensors_, options_, each(&Sequence::keys));
    } else {
      const AttentionPlan plan(batch_, heads, options_, scenario_.schedule);
      std::vector<std::byte> workspace(plan.workspace_bytes(), std::byte{0xff});
      plan.run(tensors_, {workspace});
    }
    mirror.fetch();
    std::vector<Outputs> results;
    results.reserve(inputs_.size());
    for (size_t index = 0; index < inputs_.size(); ++index) {
      results.push_back({read(out, index), read(lse, index)});
    }
    return results;
  }

 private:
  bool dense() const { return scenario_.front == Front::kDense; }
  Tensor keep(Array array) { return *arrays_.emplace_back(std::move(array)); }
  Tensor list(std::span<const int64_t> values) {
    return keep(Array::indices(scenario_.index_type, values));
  }
  template <class Field>
  Tensor each(const Field& field) {
    std::vector<int64_t> values;
    values.reserve(inputs_.size());
    for (const Sequence& sequence : scenario_.sequences)
      values.push_back(std::invoke(field, sequence));
    return list(values);
  }
  Array& make(DType dtype, std::vector<int64_t> shape, int64_t size) {
    shape.push_back(size);
    return arrays_.emplace_back(dtype, shape, scenario_.strides);
  }

  Place query_place(size_t sequence, int64_t query) const {
    return dense() ? Place{static_cast<int64_t>(sequence), query}
                   : Place{0, query_indptr_[sequence] + query};
  }
  Tensor query_view(const Tensor& tensor) const {
    return dense() ? tensor : without_first_axis(tokens_first(tensor));
  }
  Tensor cache_view(Tensor tensor) const {
    if (!dense() && scenario_.layout == KvLayout::kNHD) tensor = tokens_first(tensor);
    return scenario_.front == Front::kRagged ? without_first_axis(tensor) : tensor;
  }

  std::vector<int64_t> place_dense() {
    for (int64_t index = 0; index < std::ssize(places_); ++index) {
      for (int64_t key = 0; key < inputs_[index].k.tokens; ++key) {
        places_[index].push_back({index, key});
      }
    }
    return {std::ssize(places_), scenario_.heads.kv_heads, longest_ + scenario_.spare_keys};
  }

  std::vector<int64_t> place_batch() {
    const int64_t count = std::ssize(places_);
    const int64_t levels = std::ssize(scenario_.prefix_lengths);
    int64_t tokens = 0;
    for (const Sequence& sequence : scenario_.sequences) tokens += sequence.keys;
    free_pages_.resize(tokens / scenario_.page_size + count + levels + 1);
    std::iota(free_pages_.begin(), free_pages_.end(), 0);
    std::ranges::shuffle(free_pages_, std::mt19937(tokens));
    const int64_t pages = std::ssize(free_pages_);

    int64_t shared = 0;
    for (const int64_t length : scenario_.prefix_lengths) {
      batch_.prefixes.push_back({list(std::array{int64_t{0}, count}), place_keys({length})});
      shared += length;
      std::ranges::fill(places_, std::vector(places_[0]));
    }
    std::vector<int64_t> lengths;
    lengths.reserve(count);
    for (const Sequence& sequence : scenario_.sequences) lengths.push_back(sequence.keys - shared);
    batch_.keys = place_keys(lengths);
    batch_.query_indptr = list(query_indptr_);
    batch_.layout = scenario_.layout;
    if (scenario_.front == Front::kRagged) return {1, scenario_.heads.kv_heads, next_token_ + 2};
    return {pages, scenario_.heads.kv_heads, scenario_.page_size};
  }

  Keys place_keys(const std::vector<int64_t>& lengths) {
    const bool ragged = scenario_.front == Front::kRagged;
    std::vector<int64_t> indptr{ragged ? next_token_ : 0};
    std::vector<int64_t> pages;
    std::vector<int64_t> last_lengths;
    for (size_t index = 0; index < lengths.size(); ++index) {
      for (int64_t key = 0; key < lengths[index]; ++key) {
        const int64_t slot = key % scenario_.page_size;
        if (!ragged && slot == 0) {
          pages.push_back(free_pages_.back());
          free_pages_.pop_back();
        }
        places_[index].push_back(ragged ? Place{0, next_token_++} : Place{pages.back(), slot});
      }
      indptr.push_back(ragged ? next_token_ : std::ssize(pages));
      last_lengths.push_back((lengths[index] - 1) % scenario_.page_size + 1);
    }
    if (ragged) return RaggedKeys{list(indptr)};
    return PageTable{list(indptr), list(pages), list(last_lengths), scenario_.page_size};
  }

  Tensor copy(Block Inputs::* member, DType dtype, const std::vector<int64_t>& shape, int64_t first,
              int64_t size) {
    Array& array = make(dtype, shape, size);
    for (size_t index = 0; index < inputs_.size(); ++index) {
      const Block& block = inputs_[index].*member;
      for (int64_t token = 0; token < block.tokens; ++token) {
        const Place place =
            member == &Inputs::q ? query_place(index, token) : places_[index][token];
        for (int64_t head = 0; head < block.heads; ++head) {
          for (int64_t feature = 0; feature < size; ++feature) {
            array.set({place.page, head, place.slot, feature},
                      block.at(head, token)[first + feature]);
          }
        }
      }
    }
    return *array;
  }

  Block read(const Array& array, size_t index) const {
    Block block((*array).shape[1], inputs_[index].q.tokens, (*array).shape[3]);
    for (int64_t token = 0; token < block.tokens; ++token) {
      const Place place = query_place(index, token);
      for (int64_t head = 0; head < block.heads; ++head) {
        for (int64_t feature = 0; feature < block.size; ++feature) {
          block.at(head, token)[feature] = array.get({place.page, head, place.slot, feature});
        }
      }
    }
    return block;
  }

  void add_mask(std::vector<int64_t> shape) {
    const int64_t keys = longest_ + (dense() ? scenario_.spare_keys : 0);
    shape[0] = 1;
    if (!scenario_.mask_has_heads) shape[1] = 1;
    Array& mask = make(scenario_.mask_type, shape, keys);
    for (size_t index = 0; index < (dense() ? 1 : inputs_.size()); ++index) {
      for (int64_t query = 0; query < inputs_[index].q.tokens; ++query) {
        for (int64_t head = 0; head < shape[1]; ++head) {
          for (int64_t key = 0; key < keys; ++key) {
            const double bias = scenario_.mask(head, query, key);
            mask.set({0, head, query_place(index, query).slot, key},
                     scenario_.mask_type == DType::kBool ? static_cast<double>(bias == 0) : bias);
          }
        }
      }
    }
    tensors_.mask = without_first_axis(*mask);
    if (!scenario_.keep_mask_tiles) return;
    tensors_.mask_tiles = keep(Array(DType::kUint8, {shape[1], ceil_div(shape[2], kMaskTileQueries),
                                                     ceil_div(keys, kMaskTileKeys)}));
  }

  void add_lists(std::vector<int64_t> shape, int64_t size) {
    shape[1] = scenario_.lists_have_heads ? scenario_.heads.kv_heads : 1;
    Array& lists = make(scenario_.index_type, shape, size);
    for (size_t index = 0; index < inputs_.size(); ++index) {
      for (int64_t query = 0; query < inputs_[index].q.tokens; ++query) {
        const auto [entry, token] = query_place(index, query);
        for (int64_t head = 0; head < shape[1]; ++head) {
          int64_t place = 0;
          for (const int64_t key : scenario_.list(scenario_.sequences[index], head, query))
            lists.set({entry, head, token, place++}, static_cast<double>(key));
        }
      }
    }
    tensors_.key_indices = dense() ? *lists : without_first_axis(*lists);
  }

  void add_options() {
    tensors_.k_scale = scenario_.k_scale;
    tensors_.v_scale = scenario_.v_scale;
    if (!scenario_.sinks.empty())
      tensors_.sinks = keep(Array::of(DType::kFloat32, scenario_.sinks));
    if (!scenario_.slopes.empty()) {
      tensors_.alibi_slopes = keep(Array::of(DType::kFloat32, scenario_.slopes));
    }
    if (std::ranges::any_of(scenario_.sequences, [](auto one) { return one.offset.has_value(); })) {
      options_.query_offset =
          each([](const Sequence& one) { return one.offset.value_or(one.keys - one.queries); });
    }
    if (options_.rotary) {
      options_.rotary->query_offset = each(&Sequence::rotary_query_offset);
      options_.rotary->key_offset = each(&Sequence::rotary_key_offset);
    }
  }

  const Scenario& scenario_;
  AttentionOptions options_;
  AttentionTensors tensors_;
  Batch batch_;
  std::deque<Array> arrays_;
  std::vector<Inputs> inputs_;
  std::vector<std::vector<Place>> places_;  // of each key of each sequence
  std::vector<int64_t> query_indptr_{0};
  std::vector<int64_t> free_pages_;
  int64_t next_token_ = 3;
  int64_t longest_ = 0;
};

}  // namespace

std::vector<Outputs> run(const Scenario& scenario) { return Runner(scenario).run(); }

}  // namespace foveal::test
