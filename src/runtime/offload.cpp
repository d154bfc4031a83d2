#include "runtime/offload.hpp"

namespace foveal::engine {
namespace {

/// Every arena leaves the same gaps after rows of one size, so they cross as one piece.
Tensor with_gaps(Tensor rows) {
  rows.shape[1] = rows.strides[0];
  return rows;
}

void send_rows(const Forward& device, const Tensor& from, const Tensor& to) {
  device.run({"to the GPU"},
             [&](ModelBackend& backend) { backend.write(with_gaps(from), with_gaps(to)); });
}

Tensor fetch_rows(const Forward& device, const Tensor& rows) {
  Tensor copy(rows.data, rows.dtype, shape_of(rows).sizes);
  copy.strides = rows.strides;
  device.run({"from the GPU"},
             [&](ModelBackend& backend) { copy.data = backend.read(with_gaps(rows)).data(); });
  return copy;
}

}  // namespace

Tensor take_over(const Forward& device, const Tensor& rows) {
  const Tensor own = device.arena.keep(rows.shape[0], rows.shape[1]);
  send_rows(device, rows, own);
  return own;
}

AddExperts offloaded(AddExperts add_experts) {
  return [add_experts = std::move(add_experts)](const Forward& device, const Tensor& x,
                                                const Tensor& logits, const Tensor& out) {
    const Range inputs{0, x.shape[1]};
    const Range scores = Range{0, logits.shape[1]}.shift(inputs.end);
    const Tensor both = device.take(scores.end);  // for one wait
    device.norm_gate_add({x}, slice(both, 1, inputs));
    device.norm_gate_add({logits}, slice(both, 1, scores));
    const Tensor fetched = fetch_rows(device, both);
    device.hold->pause();

    Forward host = *device.host;
    host.batch = device.batch;
    host.arena.release();
    const Tensor sums = host.take(out.shape[1]);
    {
      const BackendHold hold = host.hold_backend();
      host.norm_gate_add({.x = slice(fetched, 1, inputs), .factor = 0}, sums);
      add_experts(host, slice(fetched, 1, inputs), slice(fetched, 1, scores), sums);
    }
    device.hold->resume();
    const Tensor result = device.take(out.shape[1]);
    send_rows(device, sums, result);
    device.norm_gate_add({.x = result, .kept = 1}, out);
  };
}

}  // namespace foveal::engine
