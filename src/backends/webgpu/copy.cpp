#include "backends/webgpu/copy.hpp"

#include "backends/gpu/strided.hpp"
#include "backends/webgpu/launch.hpp"
#include "backends/webgpu/regions.hpp"

namespace foveal::webgpu {
namespace {

using gpu::bytes_of, gpu::coalesce, gpu::contiguous, gpu::copy_on_host;

/// Calls visit(a, b) on parts that each fit in scratch.
template <class Visit>
void in_pieces(const Tensor& a, const Tensor& b, const Visit& visit) {
  if (count_elements(a) == 0) return;
  const auto choose = [&](const Region& region) {
    return outer_axis(region, a.rank, bytes_of(crop(a, region)) > Queue::scratch_bytes());
  };
  for_each_part(region_of(a), choose,
                [&](const Region& region) { visit(crop(a, region), crop(b, region)); });
}

Launch copying(const Tensor& from, const Tensor& to, float factor, float cap, bool scattered) {
  Launch launch("copy");
  launch.flag("VERBATIM", from.dtype == to.dtype && factor == 1 && cap == 0)
      .flag("CAPPED", cap != 0)
      .flag("SCATTERED", scattered)
      .given_float("factor", factor)
      .given_float("cap", cap)
      .reads("source", from)
      .writes("out", to);
  return launch;
}

}  // namespace

void convert(const Tensor& from, const Tensor& to, float factor, float cap) {
  if (count_elements(to) == 0) return;
  const std::array pair = coalesce(from, to);
  const auto choose = [&](const Region& region) {
    const Tensor source = crop(pair[0], region);
    const Tensor out = crop(pair[1], region);
    if (const auto extra = outer_axis(region, out.rank - 4, true)) return extra;
    if (const auto wide = axis_to_cut(region, {source, out})) return wide;
    return outer_axis(region, out.rank,
                      bindings_overlap(source, out) && bytes_of(source) > Queue::scratch_bytes());
  };
  for_each_part(region_of(pair[0]), choose, [&](const Region& region) {
    const Tensor out = last_four(crop(pair[1], region));
    copying(apart_from(last_four(crop(pair[0], region)), out), out, factor, cap, false)
        .run_over(out);
  });
}

Array apart_from(const Tensor& tensor, const Tensor& written) {
  if (!bindings_overlap(tensor, written)) return {tensor};
  Array copy = Queue::get().scratch(tensor.dtype, shape_of(tensor).sizes);
  convert(tensor, copy);
  return copy;
}

void append(const Append& job) {
  if (job.slots.empty()) return;
  const Tensor source = tensor_of(job.source, 1, job.heads, std::ssize(job.slots));
  const Tensor cache = tensor_of(job.cache, std::ranges::max(job.slots) / job.page_size + 1,
                                 job.heads, job.page_size);
  const auto cut_cache = [&](const Region& region) {
    return axis_to_cut(region, {crop(cache, region)}, 3);
  };
  for_each_part(region_of(cache), cut_cache, [&](const Region& segment) {
    const Tensor out = crop(cache, segment);
    const Tensor heads = slice(source, 1, segment[1]);
    const auto cut = [&](const Region& region) {
      return axis_to_cut(region, {crop(heads, region)}, 3);
    };
    for_each_part(region_of(heads), cut, [&](const Region& region) {
      std::vector<uint32_t> places;
      for (const int64_t slot : job.slots.subspan(region[2].begin, region[2].size())) {
        const int64_t page = slot / job.page_size;
        const int64_t place = slot % job.page_size;
        const bool inside = segment[0].contains(page) && segment[2].contains(place);
        places.push_back(inside ? page - segment[0].begin : kAbsent);
        places.push_back(place - segment[2].begin);
      }
      const Array tokens = apart_from(crop(heads, region), out);
      copying(tokens, slice(out, 1, region[1]), job.factor, 0, true)
          .table(Queue::get().constants(places))
          .run_over(tokens);
    });
  });
}

void upload(const Tensor& host, const Tensor& to) {
  Queue& queue = Queue::get();
  std::vector<std::byte> gathered;
  in_pieces(host, to, [&](const Tensor& from, const Tensor& part) {
    const auto bytes = static_cast<size_t>(bytes_of(from));
    std::span source(static_cast<const std::byte*>(from.data), bytes);
    if (!contiguous(from) || bytes % 4 != 0) {
      gathered.resize(round_up(bytes_of(from), 4));
      copy_on_host(from, {gathered.data(), from.dtype, shape_of(from).sizes});
      source = gathered;
    }
    if (contiguous(part) && bytes % 4 == 0 && part.buffer_offset % 4 == 0) {
      return queue.write(source, buffer_of(part), part.buffer_offset);
    }
    const Array staged = queue.scratch(part.dtype, shape_of(part).sizes);
    queue.write(source, buffer_of(staged), 0);
    convert(staged, part);
    queue.submit();
  });
}

void download(const Tensor& from, const Tensor& host) {
  Queue& queue = Queue::get();
  std::vector<std::byte> gathered;
  in_pieces(from, host, [&](const Tensor& part, const Tensor& to) {
    Array staged{part};
    if (!contiguous(part)) {
      staged = queue.scratch(part.dtype, shape_of(part).sizes);
      convert(part, staged);
    }
    const auto bytes = static_cast<size_t>(bytes_of(to));
    if (contiguous(to)) {
      return queue.read(buffer_of(staged), staged.buffer_offset,
                        {static_cast<std::byte*>(to.data), bytes});
    }
    gathered.resize(bytes);
    queue.read(buffer_of(staged), staged.buffer_offset, gathered);
    copy_on_host({gathered.data(), to.dtype, shape_of(to).sizes}, to);
  });
}

}  // namespace foveal::webgpu
