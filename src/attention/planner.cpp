#include "attention/planner.hpp"

#include <algorithm>
#include <bit>
#include <tuple>

#include "core/error.hpp"

namespace foveal {
namespace {

// Reading and packing a key takes about as long as multiplying it with this many rows, and loading
// and finishing a row as long as multiplying it with this many keys.
constexpr double kRowsPerKeyRead = 10;
constexpr double kKeysPerRowFinish = 48;
constexpr double kLeastCost = 1e6;  // about 10 microseconds: less is not worth another thread
constexpr int kMostTasksPerThread = 48;

/// Depends on the request alone, so that its bits do not depend on the rest of the batch. Many rows
/// get long chunks, since they divide well without splitting keys and have more states to merge.
int64_t default_chunk_size(int64_t rows) {
  return std::clamp<int64_t>(8 * static_cast<int64_t>(std::bit_ceil<uint64_t>(rows)), 512, 4096);
}

/// Guided self-scheduling: tasks go out costliest first, each cut to a fraction of the work that
/// is then left. So most stay whole and efficient, and the last are small enough to even out.
class PassPlanner {
 public:
  PassPlanner(Plan& plan, Pass& pass, const Tiling& tiling, bool split_kv)
      : plan_(plan), pass_(pass), tiling_(tiling), split_kv_(split_kv) {}

  /// Returns the number of states that split tasks leave.
  int64_t run(bool heads_adjacent, double coarseness) {
    std::vector<Task>& wholes = plan_.uncut_tasks;
    list_whole_tasks(heads_adjacent, wholes);
    double left = 0;
    for (const Task& task : wholes) left += cost(task);
    total_cost_ = left;
    const double least = std::max(kLeastCost, left / (kMostTasksPerThread * plan_.threads));

    pass_.tasks.clear();
    pass_.merges.clear();
    sort(wholes);
    for (const Task& task : wholes) {
      const double limit = coarseness * std::max(least, left / (2 * plan_.threads));
      cut(task, plan_.threads == 1 ? 1 : static_cast<int64_t>(cost(task) / limit) + 1);
      left -= cost(task);
    }
    sort(pass_.tasks);
    return split_states_;
  }

  double total_cost() const { return total_cost_; }

 private:
  /// In multiplications.
  double cost(const Task& task) const {
    const auto rows = static_cast<double>(task.rows.size());
    const auto keys = static_cast<double>(task.keys.size());
    return (keys * (rows + kRowsPerKeyRead) + rows * kKeysPerRowFinish) *
           static_cast<double>(task.heads.size() * (plan_.key_size() + plan_.heads.value_size));
  }

  void sort(std::vector<Task>& tasks) const {
    // A total order, since a stable sort would allocate.
    std::ranges::sort(tasks, {}, [&](const Task& task) {
      return std::tuple(-cost(task), task.request, task.rows.begin, task.heads.begin,
                        task.keys.begin);
    });
  }

  /// Part `index` of `count` of a task's rows, over just the keys that those rows see.
  Task row_part(Task task, int64_t index, int64_t count) const {
    const int64_t multiple = tiling_.row_multiple;
    const Range groups = Range{0, ceil_div(task.rows.size(), multiple)}.part(index, count);
    task.rows = task.rows.intersect(
        Range{groups.begin * multiple, groups.end * multiple}.shift(task.rows.begin));
    task.keys = {};
    const int64_t group = plan_.group_size();
    for (int64_t query = task.rows.begin / group; query < ceil_div(task.rows.end, group); ++query) {
      task.keys = task.keys.hull(plan_.places(pass_.requests[task.request], query));
    }
    if (task.keys.empty()) task.keys = {};
    return task;
  }

  void list_whole_tasks(bool heads_adjacent, std::vector<Task>& tasks) const {
    tasks.clear();
    const Range heads{0, plan_.heads.kv_heads};
    for (int64_t request = 0; request < std::ssize(pass_.requests); ++request) {
      const int64_t all_rows = pass_.requests[request].queries * plan_.group_size();
      const int64_t rows = plan_.rows_together(pass_.requests[request]);
      if (all_rows == 0) continue;
      // Where reading keys is the cost, read them in the order in which they lie.
      const bool together =
          heads_adjacent && rows <= tiling_.few_rows && !(plan_.lists && plan_.lists->per_head);
      const int64_t head_parts = ceil_div(heads.size(), together ? tiling_.most_heads : 1);
      const int64_t row_parts = ceil_div(rows, tiling_.most_rows);
      for (int64_t part = 0; part < all_rows / rows * row_parts; ++part) {
        const Range own = Range{0, rows}.shift(part / row_parts * rows);
        Task task = row_part({.request = request, .rows = own}, part % row_parts, row_parts);
        for (int64_t head_part = 0; head_part < head_parts; ++head_part) {
          task.heads = heads.part(head_part, head_parts);
          tasks.push_back(task);
        }
      }
    }
  }

  /// Cuts where it is cheapest: rows while they are ample, keys, rows while many stay together,
  /// heads, and then rows.
  void cut(const Task& task, int64_t pieces) {
    const int64_t chunks = split_kv_ ? pass_.requests[task.request].chunks(task.keys).size() : 1;
    const auto parts = [pieces](int64_t made, int64_t most) {
      return std::clamp<int64_t>(most, 1, ceil_div(pieces, made));
    };
    const int64_t key_parts = parts(parts(1, task.rows.size() / tiling_.ample_rows), chunks);
    int64_t row_parts = parts(key_parts, task.rows.size() / tiling_.least_rows);
    const int64_t head_parts = parts(row_parts * key_parts, task.heads.size());
    if (cost(task) * plan_.threads > total_cost_ / 2) {
      row_parts = parts(key_parts * head_parts, task.rows.size() / (tiling_.least_rows / 4));
    }
    row_parts = std::min(row_parts, ceil_div(task.rows.size(), tiling_.row_multiple));
    for (int64_t row = 0; row < row_parts; ++row) {
      Task part = row_parts == 1 ? task : row_part(task, row, row_parts);
      for (int64_t head = 0; head < head_parts; ++head) {
        part.heads = task.heads.part(head, head_parts);
        cut_keys(part, key_parts);
      }
    }
  }

  void cut_keys(Task task, int64_t parts) {
    const Request& request = pass_.requests[task.request];
    const Range chunks = request.chunks(task.keys);
    parts = std::min(parts, chunks.size());
    if (parts <= 1) return pass_.tasks.push_back(task);

    task.first_state = split_states_;
    split_states_ += chunks.size() * task.states();
    pass_.merges.push_back(task);
    for (int64_t index = 0; index < parts; ++index) {
      const Range own = chunks.part(index, parts);
      Task& part = pass_.tasks.emplace_back(task);
      part.keys =
          task.keys.intersect({own.begin * request.chunk_size, own.end * request.chunk_size});
      part.first_state += (own.begin - chunks.begin) * task.states();
    }
  }

  Plan& plan_;
  Pass& pass_;
  const Tiling& tiling_;
  bool split_kv_;
  double total_cost_ = 0;
  int64_t split_states_ = 0;
};

}  // namespace

void divide_work(Plan& plan, const Tiling& tiling, const Schedule& schedule, bool heads_adjacent) {
  plan.padded_items = schedule.padded_items;
  plan.threads = schedule.threads == 0 ? threads() : schedule.threads;
  for (Pass& pass : plan.passes) {
    for (Request& request : pass.requests) {
      request.chunk_size = schedule.chunk_size != 0
                               ? schedule.chunk_size
                               : default_chunk_size(plan.rows_together(request));
    }
  }

  int64_t tasks = 0;
  double cost = 0;
  // A padded plan that comes out too long is cut more coarsely, until no task is cut at all.
  for (int64_t coarseness = 1; coarseness <= int64_t{4} * plan.threads * kMostTasksPerThread;
       coarseness *= 2) {
    tasks = 0;
    cost = 0;
    plan.split_states = 0;
    for (Pass& pass : plan.passes) {
      PassPlanner planner(plan, pass, tiling, schedule.split_kv);
      plan.split_states =
          std::max(plan.split_states, planner.run(heads_adjacent, static_cast<double>(coarseness)));
      tasks += std::ssize(pass.tasks);
      cost += planner.total_cost();
    }
    if (schedule.padded_items == 0 || tasks <= schedule.padded_items) break;
  }
  if (schedule.padded_items != 0) {
    require(tasks <= schedule.padded_items, "padded_items is ", schedule.padded_items,
            ", but this batch needs at least ", tasks);
    std::vector<Task>& last = plan.passes.back().tasks;
    last.resize(last.size() + schedule.padded_items - tasks);
  }

  if (cost < kLeastCost) plan.threads = 1;
  plan.most_task_heads = plan.most_task_states = 0;
  for (const Pass& pass : plan.passes) {
    for (const Task& task : pass.tasks) {
      plan.most_task_heads = std::max(plan.most_task_heads, task.heads.size());
      plan.most_task_states = std::max(plan.most_task_states, task.states());
    }
  }
}

}  // namespace foveal
