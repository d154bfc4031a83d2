#include "model/blocks/ngram_table.hpp"

#include <numeric>

namespace foveal::engine {

NgramTable::NgramTable(Builder& builder, const std::string& prefix) {
  const Config& config = builder.config;
  const int64_t longest = config.integer("ngram_size", 2, Batch::kEarlierIds + 1);
  const int64_t heads = (longest - 1) * config.integer("heads_per_ngram", 1, 1024);
  const std::vector<int64_t> ends = config.integers("eos_token_id");
  if (ends.empty()) config.refuse("the n-gram embeddings need an eos_token_id");
  end_token_ = ends[0];
  // A GGUF file has these among its metadata.
  const auto constants = [&](const std::string& name, int64_t count) {
    if (!config.has(name)) return builder.loader.integers(prefix + name, {count}, {0, INT64_MAX});
    std::vector<int64_t> values = config.integers(name);
    if (std::ssize(values) != count) config.refuse(name, " must have ", count, " entries");
    return values;
  };
  multipliers_ = constants("layer_multipliers", longest);
  sizes_ = constants("ngram_heads_vocab_sizes", heads);
  offsets_ = constants("ngram_heads_offsets", heads);

  const int64_t width = builder.size("ple_embed_dim", builder.width);
  if (width % heads != 0) config.refuse("ple_embed_dim must be a multiple of the n-grams' heads");
  load_shards(builder, prefix + "ngram_embedding.", width / heads);
  for (int64_t head = 0; head < heads; ++head) {
    if (sizes_[head] < 1 || offsets_[head] < 0 ||
        sizes_[head] > first_rows_.back() - offsets_[head]) {
      config.refuse("the n-grams' head ", head, " lies outside their table");
    }
  }
  builder.model.reads_files = true;
}

void NgramTable::load_shards(Builder& builder, const std::string& prefix, int64_t columns) {
  Loader& loader = builder.loader;
  float factor = 1;
  for (const std::string& name : {prefix + "weight_scale", prefix + "scale"}) {
    if (loader.has(name)) factor = loader.floats(name, {1}, false)[0];
  }
  first_rows_ = {0};
  const auto add = [&](const StoredTensor& tensor) {
    const int64_t rows = tensor.shape.empty() ? 0 : tensor.shape[0];
    tensor.check_shape({rows, columns});
    const FormatTraits& traits = traits_of(tensor.checked_format());
    StoredMatrix& shard = shards_.emplace_back(
        StoredMatrix{tensor.checked_format(), rows, columns, tensor.bytes.data(),
                     columns / traits.block * traits.block_bytes, traits.block_bytes});
    if (shard.format != shards_[0].format) tensor.refuse("differs in type from the first shard");
    shard.factor = factor;
    first_rows_.push_back(first_rows_.back() + rows);
    loader.count(rows * columns);
  };
  const auto next_shard = [&] {
    return prefix + "shard_" + std::to_string(shards_.size()) + ".weight";
  };
  while (loader.has(next_shard())) add(loader.find(next_shard()));
  if (shards_.empty()) add(loader.find(prefix + "weight"));
}

std::vector<int64_t> NgramTable::rows_of(const Batch& batch) const {
  const size_t heads_each = sizes_.size() / (multipliers_.size() - 1);
  std::vector<int64_t> rows;
  for (const Batch::Sequence& sequence : batch.sequences) {
    for (int64_t index = sequence.cached; index < sequence.indices().end; ++index) {
      uint64_t hash = 0;
      bool has_ended = false;
      for (int64_t back = 0, head = 0; back < std::ssize(multipliers_); ++back) {
        const int64_t id =
            has_ended || back > index ? end_token_ : batch.id_at(sequence, index - back);
        has_ended = back > 0 && id == end_token_;
        hash ^= static_cast<uint64_t>(id) * multipliers_[back];
        for (size_t each = 0; back > 0 && each < heads_each; ++each, ++head) {
          rows.push_back(offsets_[head] + static_cast<int64_t>(hash % sizes_[head]));
        }
      }
    }
  }
  return rows;
}

std::vector<float> NgramTable::embed(const Batch& batch, ModelBackend& host) const {
  std::vector<int64_t> rows = rows_of(batch);
  Projection gathered{shards_[0], shards_[0].format};
  StoredMatrix& matrix = gathered.matrix;
  std::vector<std::byte> bytes;
  for (const int64_t row : rows) {
    const size_t shard = std::ranges::upper_bound(first_rows_, row) - first_rows_.begin() - 1;
    const std::byte* first = shards_[shard].row(row - first_rows_[shard]);
    bytes.insert(bytes.end(), first, first + matrix.row_bytes);
  }
  matrix.rows = std::ssize(rows);
  matrix.data = bytes.data();

  std::vector<float> values(matrix.rows * matrix.columns);
  std::iota(rows.begin(), rows.end(), 0);
  host.embed(*host.pack({&gathered, 1}, {}, Residence::kMapped), Tensor::of(rows), 1,
             {values.data(), DType::kFloat32, {matrix.rows, matrix.columns}});
  return values;
}

}  // namespace foveal::engine
