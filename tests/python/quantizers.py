"""Each encoder takes a weight and its name, and gives the tensors to store and their decoding."""

from functools import partial

import numpy as np
import pytest
import torch
from compressed_tensors import compressors, quantization

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _in_words(codes, bits, order=slice(None)):
    """Packs the last axis."""
    shifted = codes.long().unflatten(-1, (-1, 32 // bits))[..., order] << torch.arange(0, 32, bits)
    return shifted.sum(-1).int()


def _rounded(weight, bits, group, symmetric, order):
    """Codes [outputs, inputs], then scales and zero points [groups, outputs], and the decoding."""
    groups = weight[:, order].unflatten(1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True) / 2 ** (bits - 1)).half()
    zeros = 2 ** (bits - 1) + torch.randint(-2, 3, scales.shape) * (not symmetric)
    codes = (groups / scales + zeros).round().clamp(0, 2**bits - 1)
    decoded = (codes - zeros) * scales
    back = order.argsort()
    return codes.flatten(1)[:, back], scales[..., 0].T, zeros[..., 0].T, decoded.flatten(1)[:, back]


def _order(inputs, shuffled):
    """Like act-order's, it is the same for projections of one input."""
    seeded = torch.Generator().manual_seed(inputs)
    return torch.randperm(inputs, generator=seeded) if shuffled else torch.arange(inputs)


def gptq(name, weight, bits=4, group=128, symmetric=True, shuffled=False, version=1):
    group = group or weight.shape[1]
    order = _order(weight.shape[1], shuffled)
    codes, scales, zeros, decoded = _rounded(weight, bits, group, symmetric, order)
    parts = {
        "qweight": _in_words(codes, bits).T,
        "qzeros": _in_words(zeros - int(version == 1), bits),
        "scales": scales,
        "g_idx": (order.argsort() // group).int(),
    }
    return {name.removesuffix("weight") + key: part for key, part in parts.items()}, decoded


def awq(name, weight, group=128):
    codes, scales, zeros, decoded = _rounded(
        weight, 4, group, False, _order(weight.shape[1], False)
    )
    parts = {
        "qweight": _in_words(codes.T, 4, AWQ_ORDER),
        "qzeros": _in_words(zeros, 4, AWQ_ORDER),
        "scales": scales,
    }
    return {name.removesuffix("weight") + key: part for key, part in parts.items()}, decoded


def compressed(name, weight, format, **settings):
    arguments = quantization.QuantizationArgs(**settings)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    if arguments.group_size and arguments.group_size > 0:
        groups = weight.unflatten(1, (-1, arguments.group_size))
    else:
        groups = weight.reshape(1, -1) if arguments.strategy == "tensor" else weight[:, None]
    state = {"weight": weight}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = quantization.utils.generate_gparam(*weight.aminmax())
    scale, zero = quantization.utils.calculate_qparams(
        groups.amin(-1), groups.amax(-1), arguments, state.get("weight_global_scale")
    )
    state |= {"weight_scale": scale.half().float(), "weight_zero_point": zero}
    compressor = compressors.BaseCompressor.get_value_from_registry(format)
    parts = compressor.compress(state, scheme)
    if arguments.strategy == "tensor_group":  # which it would round to bfloat16
        codes = compressors.nvfp4.helpers.unpack_fp4_from_uint8(
            parts["weight_packed"], *weight.shape
        )
        scales = parts["weight_scale"].float() / parts["weight_global_scale"]
        decoded = codes.float() * scales.repeat_interleave(16, 1)
    else:
        decoded = compressor.decompress(parts, scheme)["weight"]
    return {name.removesuffix("weight") + key: part for key, part in parts.items()}, decoded


_nvfp4 = partial(
    compressed,
    format="nvfp4-pack-quantized",
    num_bits=4,
    type="float",
    strategy="tensor_group",
    group_size=16,
    scale_dtype=torch.float8_e4m3fn,
)


def modelopt(name, weight):
    parts, decoded = _nvfp4(name, weight)
    parts[name] = parts.pop(f"{name}_packed")
    parts[f"{name}_scale_2"] = 1 / parts.pop(f"{name}_global_scale")[0]
    return parts | {name.replace(".weight", ".input_scale"): torch.tensor(0.5)}, decoded


def mlx(name, weight, **settings):
    core = pytest.importorskip("mlx.core")
    codes, *floats = core.quantize(core.array(weight.half().numpy()), **settings)
    wide = [each.astype(core.float32) if len(floats) == 2 else each for each in floats]
    decoded = core.dequantize(codes, *wide, **settings, dtype=core.float32)
    parts = zip(["weight", "scales", "biases"], [codes, *floats], strict=False)
    return (
        {
            name.removesuffix("weight") + key: torch.from_numpy(np.array(part))
            for key, part in parts
        },
        torch.from_numpy(np.array(decoded)),
    )


def _compressed(format, **settings):
    config = {"quant_method": "compressed-tensors", "format": format}
    config["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": settings}}
    return partial(compressed, format=format, **settings), config


def _mlx(**settings):
    return partial(mlx, **settings), settings


_GPTQ = {"quant_method": "gptq", "checkpoint_format": "gptq"}
_FLOAT8 = {"format": "float-quantized", "num_bits": 8, "type": "float"}
ENCODERS = {
    "gptq-4": (gptq, _GPTQ | {"bits": 4, "group_size": 128}),
    "gptq-8-by-output": (partial(gptq, bits=8, group=None), _GPTQ | {"bits": 8, "group_size": -1}),
    "gptq-v2-asymmetric": (
        partial(gptq, group=32, symmetric=False, version=2),
        _GPTQ | {"checkpoint_format": "gptq_v2"},
    ),
    "awq-asymmetric": (awq, {"quant_method": "awq", "version": "GEMM", "zero_point": True}),
    "w4a16-32": _compressed("pack-quantized", num_bits=4, group_size=32),
    "w4a16-asymmetric": _compressed("pack-quantized", num_bits=4, group_size=128, symmetric=False),
    "w8a16": _compressed("pack-quantized", num_bits=8, strategy="channel"),
    "w8a8": _compressed("int-quantized", num_bits=8, strategy="channel"),
    "w8a8-asymmetric": _compressed("int-quantized", num_bits=8, group_size=32, symmetric=False),
    "float8-by-tensor": _compressed(**_FLOAT8, strategy="tensor"),
    "float8-by-output": _compressed(**_FLOAT8, strategy="channel"),
    "nvfp4": (_nvfp4, {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}),
    "modelopt": (modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "mlx-4": _mlx(bits=4, group_size=64),
    "mlx-8-asymmetric": _mlx(bits=8, group_size=64),
    "mlx-mxfp4": _mlx(bits=4, group_size=32, mode="mxfp4"),
    "mlx-nvfp4": _mlx(bits=4, group_size=16, mode="nvfp4"),
}
