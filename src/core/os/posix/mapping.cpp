#include "core/os/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include <bitset>
#include <cerrno>
#include <system_error>

#include "core/error.hpp"

namespace foveal::os {

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

Mapping Mapping::reserve(size_t bytes, [[maybe_unused]] std::optional<int> node) {
  if (bytes == 0) return {};
  void* data = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) fail(ErrorCode::kOutOfMemory, "cannot allocate ", bytes, " bytes");
#ifdef __linux__
  madvise(data, bytes, MADV_HUGEPAGE);
  if (node) {
    constexpr int kPreferred = 1;  // MPOL_PREFERRED
    const auto nodes = std::bitset<1024>().set(*node);
    // Containers may refuse, and a page then goes to the node that first touches it.
    syscall(SYS_mbind, data, bytes, kPreferred, &nodes, nodes.size() + 1, 0);
  }
#endif
  return {data, bytes};
}

bool Mapping::make_writable(std::span<std::byte> part) {
  return mprotect(part.data(), part.size(), PROT_READ | PROT_WRITE) == 0;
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

void Mapping::evict(std::span<std::byte> part) { madvise(part.data(), part.size(), MADV_DONTNEED); }

void Mapping::lock(std::span<const std::byte> part) {
  if (mlock(part.data(), part.size()) == 0) return;
  fail(ErrorCode::kOutOfMemory,
       "cannot lock the weights in memory: ", std::generic_category().message(errno),
       "; raise the limit that `ulimit -l` shows");
}

}  // namespace foveal::os
