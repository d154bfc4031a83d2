#pragma once

#include <algorithm>
#include <optional>

#include "backends/webgpu/pipelines.hpp"
#include "backends/webgpu/queue.hpp"

namespace foveal::webgpu {

inline constexpr uint32_t kAbsent = 0xffffffff;

template <class Record>
inline constexpr int64_t kWords = sizeof(Record) / sizeof(uint32_t);

/// Adds structs of whole words to a shader's table, and gives where they begin.
template <class Record>
int64_t append_words(std::span<const Record> records, std::vector<uint32_t>& table) {
  const int64_t first = std::ssize(table);
  table.resize(first + std::ssize(records) * kWords<Record>);
  std::ranges::copy(std::as_bytes(records),
                    std::as_writable_bytes(std::span(table).subspan(first)).begin());
  return first;
}

/// One dispatch. Naming its constants, arguments and operands here declares them in the shader.
class FOVEAL_INTERNAL Launch {
 public:
  using Four = std::array<int64_t, 4>;
  enum class Access { kQuads, kElements };

  /// `files` names those of shaders/, between spaces. A `team` brings in team.wgsl.
  explicit Launch(std::string_view files, int threads = 128, int team = 0);

  // Each combination of these is a pipeline of its own.
  Launch& flag(std::string_view name, bool value);
  Launch& constant(std::string_view name, int64_t value);
  Launch& alias(std::string_view name, std::string_view type);

  // The fields of `given`. Integers are taken modulo 2^32.
  Launch& given(std::string_view name, int64_t value);
  Launch& given(std::string_view name, const Four& values);
  Launch& given_float(std::string_view name, double value);
  Launch& table(Binding words);

  /// Operands have their axes filled up to four at the front. An empty one is never read.
  Launch& reads(std::string_view name, const Tensor& tensor, Access access = Access::kQuads);
  Launch& writes(std::string_view name, const Tensor& tensor, Access access = Access::kQuads);

  void run(int64_t groups);
  /// With a thread for each quad of `tensor`, whose shape in quads is given.shape.
  void run_over(const Tensor& tensor);

 private:
  void bind(std::string_view name, const Tensor& tensor, Access access, bool written);
  void add_field(std::string_view name, std::string_view type, std::span<const uint32_t> words);

  Shader shader_;
  std::vector<uint32_t> arguments_;
  std::optional<Binding> table_;
  std::vector<Binding> bindings_;  // of the shader's operands
};

/// Would a dispatch that writes one of these bind some byte of it twice? WebGPU forbids that.
FOVEAL_INTERNAL bool bindings_overlap(const Tensor& a, const Tensor& b);

}  // namespace foveal::webgpu
