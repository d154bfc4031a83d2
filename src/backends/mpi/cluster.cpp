#include "backends/backends.hpp"

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>

#include "core/error.hpp"
#include "core/tensor.hpp"

namespace foveal::mpi {
namespace {

using namespace std::chrono_literals;

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(ErrorCode::kUnavailable, "cannot reach the other ranks: ", text.substr(0, length));
}

int count_of(int64_t elements) {
  require(elements <= INT32_MAX, "a message between ranks has over 2^31 elements");
  return static_cast<int>(elements);
}

/// MPI's own wait spins, which would keep a core of each idle rank busy. Naps grow with the wait,
/// so that they add little to it.
void await(MPI_Request& request) {
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0;;) {
    check(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    if (done != 0) return;
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
    if (waited > 5ms)
      std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 256, 2ms));
  }
}

class World final : public Cluster {
 public:
  World() {
    int provided = 0;  // the server steps the engine on a thread of its own
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
    require(provided >= MPI_THREAD_SERIALIZED, "this MPI library does not allow threads");
    check(MPI_Comm_set_errhandler(all_, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(all_, &index_));
    check(MPI_Comm_size(all_, &count_));
    MPI_Comm here = MPI_COMM_NULL;
    check(MPI_Comm_split_type(all_, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &here));
    check(MPI_Comm_size(here, &here_));
    check(MPI_Comm_free(&here));
  }

  /// Not every launcher ends a job when one rank does, and the others would wait for ever.
  ~World() override {
    if (int left = 0; MPI_Finalized(&left) == MPI_SUCCESS && left == 0) MPI_Abort(all_, 1);
  }

  Rank rank() const override { return {index_, count_}; }
  int64_t ranks_here() const override { return here_; }

  void broadcast(std::vector<int64_t>& words) override {
    int size = count_of(std::ssize(words));
    requests_.resize(1);
    check(MPI_Ibcast(&size, 1, MPI_INT, 0, all_, requests_.data()));
    await(requests_[0]);
    words.resize(size);
    check(MPI_Bcast(words.data(), size, MPI_INT64_T, 0, all_));
  }

  void take_least(std::vector<int64_t>& words) override {
    check(MPI_Allreduce(MPI_IN_PLACE, words.data(), count_of(std::ssize(words)), MPI_INT64_T,
                        MPI_MIN, all_));
  }

  void all_reduce(const Tensor& x, bool ordered) override {
    float* values = floats_of(x, 0);
    const int size = count_of((x.shape[0] - 1) * x.strides[0] + x.shape[1]);
    // MPI chooses its order by the size of the message, but two terms have only one.
    if (!ordered || count_ <= 2) {
      return check(MPI_Allreduce(MPI_IN_PLACE, values, size, MPI_FLOAT, MPI_SUM, all_));
    }
    terms_.resize(int64_t{size} * count_);
    check(MPI_Allgather(values, size, MPI_FLOAT, terms_.data(), size, MPI_FLOAT, all_));
    std::copy_n(terms_.begin(), size, values);
    for (int64_t term = 1; term < count_; ++term) {
      std::transform(values, values + size, &terms_[term * size], values, std::plus());
    }
  }

  void all_gather(const Tensor& x) override {
    firsts_.clear();
    sizes_.clear();
    for (int index = 0; index < count_; ++index) {
      const Range part = Rank{index, count_}.part_of(x.shape[1]);
      firsts_.push_back(count_of(part.begin));
      sizes_.push_back(count_of(part.size()));
    }
    requests_.resize(x.shape[0]);
    for (int64_t row = 0; row < x.shape[0]; ++row) {
      float* whole = floats_of(x, row);
      check(MPI_Igatherv(index_ == 0 ? MPI_IN_PLACE : whole + firsts_[index_], sizes_[index_],
                         MPI_FLOAT, whole, sizes_.data(), firsts_.data(), MPI_FLOAT, 0, all_,
                         &requests_[row]));
    }
    check(MPI_Waitall(count_of(x.shape[0]), requests_.data(), MPI_STATUSES_IGNORE));
  }

  void leave() override { check(MPI_Finalize()); }

 private:
  MPI_Comm all_ = MPI_COMM_WORLD;
  int index_ = 0, count_ = 0, here_ = 0;
  std::vector<MPI_Request> requests_;
  std::vector<int> firsts_, sizes_;
  std::vector<float> terms_;
};

}  // namespace

std::unique_ptr<Cluster> join() { return std::make_unique<World>(); }

}  // namespace foveal::mpi
