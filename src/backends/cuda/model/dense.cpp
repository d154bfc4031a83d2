// Dense GEMM through cuBLASLt, which is loaded only once a model needs it.
#include <cublasLt.h>

#include <filesystem>

#include "backends/cuda/model/kernels.hpp"
#include "core/error.hpp"
#include "core/os/library.hpp"

namespace foveal::cuda {
namespace {

/// That of the toolkit of the build or, where that is absent, any of its version.
void* find(const char* symbol) {
  static const os::Library library([] {
    const std::string name = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
    const auto own = std::filesystem::path(FOVEAL_CUDA_LIBRARIES) / name;
    return exists(own) ? own.string() : name;
  }());
  return library.find(symbol);
}

#define FOVEAL_FUNCTION(name)                                                    \
  [] {                                                                           \
    static auto* const found = reinterpret_cast<decltype(&(name))>(find(#name)); \
    return found;                                                                \
  }()

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorCode::kOutOfMemory : ErrorCode::kUnavailable,
       "cuBLASLt failed: ", FOVEAL_FUNCTION(cublasLtGetStatusString)(status));
}

/// The library's matrices are column-major, so it sees the transpose of ours.
std::shared_ptr<cublasLtMatrixLayoutOpaque_t> layout_of(DType dtype, int rows, int columns) {
  const cudaDataType type = dtype == DType::kFloat16    ? CUDA_R_16F
                            : dtype == DType::kBfloat16 ? CUDA_R_16BF
                                                        : CUDA_R_32F;
  cublasLtMatrixLayout_t layout = nullptr;
  check(FOVEAL_FUNCTION(cublasLtMatrixLayoutCreate)(&layout, type, columns, rows, columns));
  return {layout, FOVEAL_FUNCTION(cublasLtMatrixLayoutDestroy)};
}

}  // namespace

std::shared_ptr<void> open_dense_library() {
  cublasLtHandle_t handle = nullptr;
  check(FOVEAL_FUNCTION(cublasLtCreate)(&handle));
  return {handle, FOVEAL_FUNCTION(cublasLtDestroy)};
}

void run_dense(const DenseArguments& arguments, void* stream) {
  cublasLtMatmulDesc_t call = nullptr;
  check(FOVEAL_FUNCTION(cublasLtMatmulDescCreate)(&call, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const std::shared_ptr<void> owner(call, FOVEAL_FUNCTION(cublasLtMatmulDescDestroy));
  const int32_t transposed = CUBLAS_OP_T;
  check(FOVEAL_FUNCTION(cublasLtMatmulDescSetAttribute)(call, CUBLASLT_MATMUL_DESC_TRANSA,
                                                        &transposed, sizeof(transposed)));
  const auto weights = layout_of(arguments.dtype, arguments.outputs, arguments.inputs);
  const auto x = layout_of(arguments.dtype, arguments.rows, arguments.inputs);
  const auto sums = layout_of(DType::kFloat32, arguments.rows, arguments.outputs);
  const float one = 1;
  const float zero = 0;
  check(FOVEAL_FUNCTION(cublasLtMatmul)(static_cast<cublasLtHandle_t>(arguments.library), call,
                                        &one, arguments.weights, weights.get(), arguments.x,
                                        x.get(), &zero, arguments.sums, sums.get(), arguments.sums,
                                        sums.get(), nullptr, arguments.workspace,
                                        kDenseWorkspaceBytes, static_cast<cudaStream_t>(stream)));
}

}  // namespace foveal::cuda
