#include "core/os/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <bitset>
#include <cerrno>
#include <functional>
#include <system_error>

#include "core/arithmetic.hpp"
#include "core/error.hpp"

namespace foveal::os {

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

Mapping Mapping::zeros(size_t bytes) {
  if (bytes == 0) return {};
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) fail(ErrorCode::kOutOfMemory, "cannot allocate ", bytes, " bytes");
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {data, bytes};
}

Mapping Mapping::file(const std::filesystem::path& path) {
  std::error_code error;
  const size_t size = std::filesystem::file_size(path, error);
  if (!error) {
    if (size == 0) return {};
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    void* data =
        descriptor < 0 ? MAP_FAILED : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    error.assign(errno, std::generic_category());
    if (descriptor >= 0) close(descriptor);
    if (data != MAP_FAILED) return {data, size};
  }
  fail(ErrorCode::kBadFile, "cannot read ", path.string(), ": ", error.message());
}

void Mapping::prefer_node([[maybe_unused]] int node) const {
#ifdef __linux__
  constexpr int kPreferred = 1;  // MPOL_PREFERRED
  const auto nodes = std::bitset<1024>().set(node);
  // Containers may refuse, and a page then goes to the node that first touches it.
  syscall(SYS_mbind, data(), size(), kPreferred, &nodes, nodes.size() + 1, 0);
#endif
}

void Mapping::release(std::span<const std::byte> part) const {
  if (std::less()(part.data(), data()) || !std::less()(part.data(), data() + size())) return;
  // A fault maps its neighbours too, up to a huge page, even those that were released before.
  const int64_t first = part.data() - data();
  const int64_t begin = round_down(first, kHugePage);
  const int64_t end =
      std::min<int64_t>(round_up(first + std::ssize(part), kHugePage), std::ssize(bytes_));
  madvise(data() + begin, end - begin, MADV_DONTNEED);
}

void Mapping::lock(std::span<const std::byte> part) {
  if (mlock(part.data(), part.size()) == 0) return;
  fail(ErrorCode::kOutOfMemory,
       "cannot lock the weights in memory: ", std::generic_category().message(errno),
       "; raise the limit that `ulimit -l` shows");
}

}  // namespace foveal::os
