#include "core/os/mapping.hpp"

#include <algorithm>
#include <functional>

#include "core/arithmetic.hpp"
#include "core/error.hpp"

namespace foveal::os {

Mapping Mapping::zeros(size_t bytes, std::optional<int> node) {
  Mapping mapping = reserve(bytes, node);
  mapping.commit(bytes);
  return mapping;
}

void Mapping::commit(size_t bytes) {
  if (bytes <= committed_) return;
  // The system gives a huge page only if all of it is committed.
  const auto address = reinterpret_cast<int64_t>(data());
  const auto end = std::min<size_t>(
      round_up(address + static_cast<int64_t>(bytes), kHugePage) - address, size());
  if (!make_writable(bytes_.subspan(committed_, end - committed_)))
    fail(ErrorCode::kOutOfMemory, "cannot allocate ", end - committed_, " bytes");
  committed_ = end;
}

void Mapping::release(std::span<const std::byte> part) const {
  if (std::less()(part.data(), data()) || !std::less()(part.data(), data() + size())) return;
  // A fault maps its neighbours too, up to a huge page, even those that were released before.
  const int64_t first = part.data() - data();
  const int64_t begin = round_down(first, kHugePage);
  const int64_t end =
      std::min<int64_t>(round_up(first + std::ssize(part), kHugePage), std::ssize(bytes_));
  evict(bytes_.subspan(begin, end - begin));
}

}  // namespace foveal::os
