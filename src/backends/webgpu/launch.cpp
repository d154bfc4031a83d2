#include "backends/webgpu/launch.hpp"

#include <bit>

#include "backends/webgpu/regions.hpp"
#include "core/error.hpp"

namespace foveal::webgpu {
namespace {

void check_binding(const Tensor& tensor) {
  const Range bytes = extent_of(tensor);
  const auto size = static_cast<int64_t>(wgpu().BufferGetSize(buffer_of(tensor)));
  require(bytes.begin >= 0 && round_up(bytes.end, 4) <= size, "a tensor spans bytes ", bytes.begin,
          " to ", bytes.end, ", but its WGPUBuffer has ", round_down(size, 4), " in whole words");
  require(tensor.buffer_offset % size_of(tensor.dtype) == 0, "buffer_offset is ",
          tensor.buffer_offset, ", but must be a multiple of the size of ", tensor.dtype);
  if (!fits(tensor)) {
    fail(ErrorCode::kOutOfMemory, "the smallest part of this call spans ", bytes.size(),
         " bytes, but a binding on ", Gpu::get().name, " has at most ", Gpu::get().binding_bytes);
  }
}

}  // namespace

bool bindings_overlap(const Tensor& a, const Tensor& b) {
  return a.data == b.data && !binding_of(a).intersect(binding_of(b)).empty();
}

Launch::Launch(std::string_view files, int threads, int team)
    : shader_{.files = std::string(files), .threads = threads, .team = team} {}

Launch& Launch::flag(std::string_view name, bool value) {
  shader_.constants.append("const ").append(name).append(value ? " = true;\n" : " = false;\n");
  return *this;
}

Launch& Launch::constant(std::string_view name, int64_t value) {
  shader_.constants.append("const ").append(name).append(" = " + std::to_string(value) + "u;\n");
  return *this;
}

Launch& Launch::alias(std::string_view name, std::string_view type) {
  shader_.constants.append("alias ").append(name).append(" = ").append(type).append(";\n");
  return *this;
}

void Launch::add_field(std::string_view name, std::string_view type,
                       std::span<const uint32_t> words) {
  arguments_.resize(round_up(std::ssize(arguments_), std::ssize(words)));
  arguments_.insert(arguments_.end(), words.begin(), words.end());
  shader_.fields.append(name).append(": ").append(type).append(", ");
}

Launch& Launch::given(std::string_view name, int64_t value) {
  add_field(name, "u32", std::array{static_cast<uint32_t>(value)});
  return *this;
}

Launch& Launch::given(std::string_view name, const Four& values) {
  std::array<uint32_t, 4> words{};
  std::ranges::copy(values, words.begin());
  add_field(name, "vec4u", words);
  return *this;
}

Launch& Launch::given_float(std::string_view name, double value) {
  add_field(name, "f32", std::array{std::bit_cast<uint32_t>(static_cast<float>(value))});
  return *this;
}

Launch& Launch::table(Binding words) {
  table_ = words;
  return *this;
}

Launch& Launch::reads(std::string_view name, const Tensor& tensor, Access access) {
  bind(name, tensor, access, false);
  return *this;
}

Launch& Launch::writes(std::string_view name, const Tensor& tensor, Access access) {
  bind(name, tensor, access, true);
  return *this;
}

void Launch::bind(std::string_view name, const Tensor& tensor, Access access, bool written) {
  Operand operand{.name = std::string(name), .written = written};
  Binding binding;
  Four strides{};
  int64_t first = 0;
  int64_t size = 1;
  if (tensor.data != nullptr && count_elements(tensor) > 0) {
    check_binding(tensor);
    binding = {buffer_of(tensor), binding_of(tensor)};
    const Tensor full = with_rank(tensor, 4);
    for (int axis = 0; axis < 4; ++axis)
      strides[axis] = full.shape[axis] > 1 ? full.strides[axis] : 0;
    first = (tensor.buffer_offset - binding.bytes.begin) / size_of(tensor.dtype);
    size = full.shape[3];
    operand.dtype = tensor.dtype;
    operand.packed = access == Access::kQuads && strides[3] == 1 &&
                     (first | size | strides[0] | strides[1] | strides[2]) % 4 == 0;
  }
  given(operand.name + "_strides", strides);
  given(operand.name + "_first", first);
  given(operand.name + "_size", size);
  shader_.operands.push_back(std::move(operand));
  bindings_.push_back(binding);
}

void Launch::run(int64_t groups) {
  if (groups == 0) return;
  Queue& queue = Queue::get();
  given("groups", groups);
  const Binding arguments = queue.constants(arguments_);
  std::vector<WGPUBindGroupEntry> entries;
  const auto add = [&](const Binding& binding) {
    entries.push_back({.binding = static_cast<uint32_t>(entries.size()),
                       .buffer = binding.buffer,
                       .offset = static_cast<uint64_t>(binding.bytes.begin),
                       .size = static_cast<uint64_t>(binding.bytes.size())});
  };
  add(arguments);
  add(table_.value_or(arguments));
  for (size_t index = 0; index < bindings_.size(); ++index) {
    const Binding& binding = bindings_[index];
    add(binding.buffer == nullptr ? arguments : binding);
    // A dispatch that writes a buffer must bind all its parts as writable.
    for (size_t other = 0; other < bindings_.size(); ++other) {
      shader_.operands[index].writable |=
          shader_.operands[other].written && bindings_[other].buffer == binding.buffer;
    }
    for (size_t other = 0; other < index && shader_.operands[index].writable; ++other) {
      require(bindings_[other].buffer != binding.buffer ||
                  bindings_[other].bytes.intersect(binding.bytes).empty(),
              "the operands ", shader_.operands[index].name, " and ", shader_.operands[other].name,
              " share a binding's memory");
    }
  }

  const Pipeline& pipeline = pipeline_for(shader_);
  const WGPUBindGroupDescriptor descriptor{
      .layout = pipeline.layout.get(), .entryCount = entries.size(), .entries = entries.data()};
  const Owned<WGPUBindGroupImpl> group(wgpu().DeviceCreateBindGroup(Gpu::get().device, &descriptor),
                                       wgpu().BindGroupRelease);
  Gpu::check();
  queue.dispatch(pipeline.pipeline.get(), group.get(), groups);
}

void Launch::run_over(const Tensor& tensor) {
  const Tensor full = with_rank(tensor, 4);
  const Four shape{full.shape[0], full.shape[1], full.shape[2], ceil_div(full.shape[3], 4)};
  given("shape", shape);
  run(ceil_div(shape[0] * shape[1] * shape[2] * shape[3], shader_.threads));
}

}  // namespace foveal::webgpu
