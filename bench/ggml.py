"""ggml_flash_attn_ext from a library that the user has built: ggml's own, or ik_llama.cpp's."""

import ctypes
import weakref
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from bench.workloads import Inputs, Run, Workload

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
_MASK_ROWS = 64  # a mask's rows are padded to a multiple of this


class _Parameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class _Plan(ctypes.Structure):
    """The two libraries agree on the first fields; the rest is opaque."""

    _fields_ = (("work_size", c_size_t), ("work", c_void_p), ("rest", c_void_p * 14))


_SIGNATURES = {
    "ggml_init": (c_void_p, [_Parameters]),
    "ggml_free": (None, [c_void_p]),
    "ggml_new_tensor_4d": (c_void_p, [c_void_p, c_int, *[c_int64] * 4]),
    "ggml_view_4d": (c_void_p, [c_void_p, c_void_p, *[c_int64] * 4, *[c_size_t] * 4]),
    "ggml_get_data": (c_void_p, [c_void_p]),
    "ggml_flash_attn_ext": (c_void_p, [*[c_void_p] * 5, *[c_float] * 3]),
    "ggml_new_graph": (c_void_p, [c_void_p]),
    "ggml_build_forward_expand": (None, [c_void_p, c_void_p]),
    "ggml_graph_plan": (_Plan, [c_void_p, c_int, c_void_p]),
    "ggml_graph_compute": (c_int, [c_void_p, c_void_p]),
}


class Ggml:
    def __init__(self, path: Path, threads: int) -> None:
        self._library = ctypes.CDLL(str(path))
        self._threads = threads
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments

    def prepare(self, cache: torch.dtype, workload: Workload, inputs: Inputs) -> Run:
        """Converting the inputs to ggml's types, and making its mask, are outside the time."""
        ggml = self._library
        q, k, v = inputs
        mask = torch.zeros(-(-workload.queries // _MASK_ROWS) * _MASK_ROWS, workload.keys).half()
        mask[: workload.queries].masked_fill_(~workload.mask(), -torch.inf)
        size = 4 * q.nbytes + k.nbytes + v.nbytes + mask.nbytes + (4 << 20)
        context = ggml.ggml_init(_Parameters(size, None, False))

        def upload(array: Tensor) -> int:
            tensor: int = ggml.ggml_new_tensor_4d(context, _TYPES[array.dtype], *array.shape[::-1])
            ctypes.memmove(ggml.ggml_get_data(tensor), array.data_ptr(), array.nbytes)
            return tensor

        keys = upload(k.to(cache))
        if workload.latent_size:
            strides = (2 * stride for stride in k.stride()[2::-1])
            values = ggml.ggml_view_4d(context, keys, *v.shape[::-1], *strides, 0)
        else:
            values = upload(v.to(cache))
        result = ggml.ggml_flash_attn_ext(
            context,
            upload(q.float()),
            keys,
            values,
            upload(mask[None, None]),
            workload.head_size**-0.5,
            0,
            workload.softcap or 0,
        )
        graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(graph, result)
        plan = ggml.ggml_graph_plan(graph, self._threads, None)
        work = torch.zeros(plan.work_size + 64, dtype=torch.uint8)
        shape = torch.Size([workload.batch, workload.queries, workload.query_heads, v.shape[-1]])
        memory = (c_float * shape.numel()).from_address(ggml.ggml_get_data(result))
        out = torch.frombuffer(memory, dtype=torch.float32).view(shape).transpose(1, 2)

        def run() -> Tensor:
            plan.work = work.data_ptr()
            ggml.ggml_graph_compute(graph, ctypes.byref(plan))
            return out

        weakref.finalize(run, ggml.ggml_free, context)
        return run
