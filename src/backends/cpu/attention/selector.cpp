#include "backends/cpu/attention/selector.hpp"

#include <cstring>

#include "backends/cpu/attention/top_keys.hpp"
#include "backends/cpu/attention/workspace.hpp"
#include "backends/cpu/parallel.hpp"

namespace foveal::cpu {
namespace {

using Ranked = TopKeys::Ranked;

constexpr int64_t kTaskRows = 512;  // over which packing a tile costs little
constexpr int64_t kLeastPartKeys = 2048;

class ListWriter {
 public:
  ListWriter(const Selection& selection, const Request& request, int64_t query)
      : selection_(selection),
        list_(selection.out.at(request.batch, 0, request.first_query + query)) {}

  void add(int64_t key) { add_tokens(key, selection_.ratio); }
  void finish(Range seen) {
    add_tokens(seen.empty() ? 0 : seen.end, selection_.ratio - 1);
    while (place_ < selection_.out.size) put(-1);
  }

 private:
  void add_tokens(int64_t key, int64_t count) {
    for (int64_t token = 0; token < count; ++token) put(key * selection_.ratio + token);
  }
  void put(int64_t index) {
    const auto word = static_cast<int32_t>(index);
    std::memcpy(list_.from(place_++).data, &word, sizeof(word));
  }

  const Selection& selection_;
  Row list_;
  int64_t place_ = 0;
};

class Selector {
 public:
  Selector(const LibraryKernels& kernels, const Plan& plan, const Selection& selection)
      : kernels_(kernels), plan_(plan), selection_(selection) {
    shape_.heads = {heads_, 1, plan.heads.head_size, 0};
    shape_.most_task_heads = 1;
    list_tasks();
  }

  void run() {
    // With few tasks each is cut into parts, whose best keys wait to be compared.
    const int64_t count = std::ssize(tasks_);
    const int64_t enough = workers_ == 1 ? 1 : ceil_div(4 * workers_, std::max<int64_t>(count, 1));
    const int64_t parts =
        std::clamp<int64_t>(most_keys_ / std::max(kLeastPartKeys, 4 * wanted_), 1, enough);
    const int64_t queries = shape_.most_task_states / heads_;
    const int64_t room = most_keys_ == 0 ? 0 : TopKeys::room_for(wanted_);
    const int64_t slots = parts == 1 ? workers_ : count * parts;
    const int64_t thread_bytes = kernels_.indexer_bytes(shape_);
    const OwnWorkspace memory(workers_ * thread_bytes + 8 * slots * queries * room);
    auto* rooms = reinterpret_cast<Ranked*>(memory.data() + workers_ * thread_bytes);
    // [task or thread][query][part], so that a query's parts are neighbours
    const auto room_of = [&](int64_t owner, int64_t query) {
      return rooms + (owner * queries + query) * parts * room;
    };
    std::vector<TopKeys> best(slots * queries, TopKeys(0, nullptr));

    parallel_for(count * parts, workers_, [&](int64_t unit, Worker worker) {
      Task task = tasks_[unit / parts];
      task.keys = task.keys.part(unit % parts, parts);
      const int64_t slot = parts == 1 ? worker.index() : unit;
      const std::span own(best.data() + slot * queries, task.rows.size() / heads_);
      for (int64_t query = 0; TopKeys& each : own) {
        each = {wanted_, room_of(slot / parts, query++) + slot % parts * room};
      }
      if (!task.keys.empty()) {
        kernels_.score_keys({plan_, shape_, selection_}, task, own,
                            memory.data() + worker.index() * thread_bytes, worker);
      }
      for (int64_t query = 0; TopKeys& each : own) {
        const std::span<Ranked> keys = each.best();
        if (parts == 1) write(task, query++, keys);
      }
    });
    if (parts == 1) return;
    parallel_for(count * queries, workers_, [&](int64_t unit, Worker) {
      const int64_t task = unit / queries;
      const int64_t query = unit % queries;
      if (query >= tasks_[task].rows.size() / heads_) return;
      Ranked* end = room_of(task, query) + best[task * parts * queries + query].best().size();
      for (int64_t part = 1; part < parts; ++part) {
        end = std::ranges::copy(best[(task * parts + part) * queries + query].best(), end).out;
      }
      write(tasks_[task], query, {room_of(task, query), end});
    });
  }

 private:
  /// The last queries go first: under a causal mask they have the most keys.
  void list_tasks() {
    const int64_t together = ceil_div(kTaskRows, heads_);
    for (int64_t index = 0; const Request& request : plan_.passes[0].requests) {
      for (int64_t end = request.queries; end > 0; end -= together) {
        const Range queries{std::max<int64_t>(end - together, 0), end};
        Task task{index, {0, 1}, {queries.begin * heads_, queries.end * heads_}};
        for (int64_t query = queries.begin; query < queries.end; ++query) {
          const Range seen = plan_.visible_keys(request, query);
          if (seen.size() > wanted_) task.keys = task.keys.hull(seen);
        }
        most_keys_ = std::max(most_keys_, task.keys.size());
        shape_.most_task_states = std::max(shape_.most_task_states, task.rows.size());
        tasks_.push_back(task);
      }
      ++index;
    }
  }

  /// A query that sees no more keys than it wants takes them all, whatever their scores.
  void write(const Task& task, int64_t index, std::span<Ranked> keys) const {
    const Request& request = plan_.passes[0].requests[task.request];
    const int64_t query = task.rows.begin / heads_ + index;
    const Range seen = plan_.visible_keys(request, query);
    ListWriter list(selection_, request, query);
    if (seen.size() <= wanted_) {
      for (int64_t key = seen.begin; key < seen.end; ++key) list.add(key);
      return list.finish(seen);
    }
    if (std::ssize(keys) > wanted_) {
      std::ranges::nth_element(keys, keys.begin() + wanted_, std::greater());
      keys = keys.first(wanted_);
    }
    std::ranges::sort(keys, {}, TopKeys::position_of);
    for (const Ranked key : keys) list.add(TopKeys::position_of(key));
    list.finish(seen);
  }

  const LibraryKernels& kernels_;
  const Plan& plan_;
  const Selection& selection_;
  const int64_t heads_ = plan_.heads.query_heads;
  const int64_t wanted_ = selection_.count();
  const int workers_ = threads();
  Plan shape_;
  std::vector<Task> tasks_;
  int64_t most_keys_ = 0;  // of a task
};

}  // namespace

void select_keys(const LibraryKernels& kernels, const Plan& plan, const Selection& selection) {
  Selector(kernels, plan, selection).run();
}

}  // namespace foveal::cpu
