// The ops that models are written in. Activations are [tokens, features], float32 unless stated.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "foveal/tensor.hpp"

namespace foveal {

/// A row-major tensor that owns its memory on a device.
struct Array : Tensor {
  std::shared_ptr<void> memory;

  Tensor first(int64_t rows) const {
    Tensor part = *this;
    part.shape[0] = rows;
    return part;
  }
};

/// One matrix of a checkpoint, in host memory.
struct Projection {
  Tensor weight;               // [outputs, inputs]
  std::optional<Tensor> bias;  // [outputs]
};

/// How projections of the same input, and of one type, join into one product.
enum class Fusion {
  kStacked,    // their outputs, one after another
  kSiluGated,  // silu(first) * second
};

/// Projections in the layout that their backend multiplies fastest.
struct Weights {
  virtual ~Weights() = default;

  DType dtype = DType::kFloat32;
  Fusion fusion = Fusion::kStacked;
  int64_t inputs = 0;
  int64_t outputs = 0;
};

/// Splits fused projections into heads, rotates queries and keys, and stores keys and values.
struct HeadSplit {
  Tensor projections;  // [tokens, (Hq + 2 Hkv) * D]
  Tensor rotations;    // [tokens, D]: cosines, then sines, for the pairs (d, d + D/2)
  Tensor slots;        // [tokens], int64: page * page size + place in the page
  Tensor queries;      // [tokens, Hq, D], of any type
  Tensor keys;         // [pages, Hkv, page size, D], of any type
  Tensor values;
};

/// One device's queue. Arguments arrive checked. One thread at a time may use it.
class ModelBackend {
 public:
  virtual ~ModelBackend() = default;

  /// Memory is committed as it is touched, where the device can.
  virtual Array allocate(DType dtype, std::initializer_list<int64_t> shape) = 0;
  virtual int64_t free_bytes() const = 0;
  /// Copies a host tensor to one of the same shape, converting between floating-point types.
  virtual void write(const Tensor& host, const Tensor& out) = 0;
  /// Waits for the queue. The values last until the next op.
  virtual std::span<float> read(const Tensor& tensor) = 0;
  virtual std::unique_ptr<Weights> pack(std::span<const Projection> parts, Fusion fusion) = 0;

  /// out[i] = the weights of output tokens[i], so that a tied embedding is stored once.
  virtual void embed(const Weights& table, const Tensor& tokens, const Tensor& out) = 0;
  /// Normalizes the given `rows` of x, or else all of them.
  virtual void rms_norm(const Tensor& x, const std::optional<Tensor>& rows, const Tensor& gain,
                        float epsilon, const Tensor& out) = 0;
  /// out = x W, or out += x W. x may be of any type.
  virtual void project(const Tensor& x, const Weights& weights, const Tensor& out, bool add) = 0;
  virtual void split_heads(const HeadSplit& split) = 0;
};

}  // namespace foveal
