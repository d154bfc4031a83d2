"""Arrays of any library, in and out with no copy."""

import functools
import reprlib
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from foveal import _native
from foveal._native import View

Array: TypeAlias = Any
"""Anything with `__dlpack__`."""
ArrayT = TypeVar("ArrayT")
Indices: TypeAlias = int | Sequence[int] | Array

_ADDED_TYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")  # to NumPy, by ml_dtypes


class Library:
    """Any library that speaks DLPack."""

    def view(self, name: str, array: Array, writable: bool) -> View | None:
        return _native.view(array, name, writable)

    def export(self, result: View, like: Array) -> Array:
        index = 0
        if result.device == "cuda":
            index = like.__dlpack_device__()[1]
            _native.synchronize("cuda")  # the library may go on in a stream of its own
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().from_dlpack(result.dlpack(index))
        return result.dlpack(index)


class NumPy(Library):
    """DLPack cannot carry the types that ml_dtypes adds, so they travel as bits."""

    def view(self, name: str, array: Array, writable: bool) -> View | None:
        dtype = array.dtype
        if dtype.isbuiltin != 2:
            return _native.view(array, name, writable)
        if (added := _added_type_name(dtype)) is None:
            return None
        return _native.view(array.view(f"u{dtype.itemsize}"), name, writable, added)

    def export(self, result: View, like: Array) -> Array:
        if result.dtype not in _ADDED_TYPES:
            return result.numpy()
        if result.dtype not in np.sctypeDict:
            raise TypeError(
                f"the result is {result.dtype}, which NumPy has only after `import ml_dtypes`"
            )
        return result.numpy().view(result.dtype)


@functools.cache
def _added_type_name(dtype: np.dtype[Any]) -> str | None:
    return dtype.name if dtype.name in _ADDED_TYPES else None


class Torch(Library):
    """Goes through capsules, which cost a tenth of `Tensor.__dlpack__`."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._to_capsule = torch.utils.dlpack.to_dlpack
        self._from_capsule = torch._C._from_dlpack

    def view(self, name: str, array: Array, writable: bool) -> View | None:
        if array.requires_grad:
            raise ValueError(
                f"{name} requires gradients, which foveal does not compute; pass {name}.detach()"
            )
        on_cpu = array.is_cpu
        if not on_cpu and not array.is_cuda:
            raise ValueError(f"{name} is on device {array.device}, but needs to be on cpu or cuda")
        if array.is_neg():
            raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        try:
            capsule = self._to_capsule(array)
        except (RuntimeError, BufferError) as error:
            raise TypeError(f"{name} is no plain strided tensor: {error}") from None
        found = _native.view(capsule, name, writable)
        if not on_cpu and found is not None:
            self._join_stream(array.device, found)
        return found

    def _join_stream(self, device: Any, found: View) -> None:
        """Results come from PyTorch's allocator, which neither waits nor breaks a graph."""
        found.stream = self._torch.cuda.current_stream().cuda_stream
        found.allocator = lambda shape, dtype: view(
            "out", self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=device), True
        )

    def export(self, result: View, like: Array) -> Array:
        return self._from_capsule(result.capsule())


@functools.cache
def _library_of(kind: type) -> Library:
    if isinstance(own := getattr(kind, "_foveal_library", None), Library):
        return own
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor):
        return Torch(torch)
    return NumPy() if issubclass(kind, np.ndarray) else Library()


def view(name: str, array: Array, writable: bool = False) -> View:
    found = _library_of(type(array)).view(name, array, writable)  # type: ignore[arg-type]
    if found is not None:
        return found
    if hasattr(array, "dtype") and hasattr(array, "__dlpack__"):
        raise TypeError(
            f"{name} has type {array.dtype}, but needs float32, float16, bfloat16 or float8 for"
            " numbers, bool for a mask, or int32 or int64 for indices, with whole-element strides"
        )
    raise TypeError(f"{name} is {reprlib.repr(array)}, but needs to be a DLPack array")


def export(result: View, like: ArrayT) -> ArrayT:
    """A result of `_native.empty`, as the kind of array that `like` is."""
    array: ArrayT = _library_of(type(like)).export(result, like)  # type: ignore[arg-type]
    return array


def indices(name: str, values: Indices) -> View:
    """An integer, a list of them, or an array. Plans are made on the host."""
    if hasattr(values, "__dlpack__") and not isinstance(values, np.generic):
        if getattr(values, "is_cuda", False):
            return view(name, values.cpu())  # type: ignore[union-attr]
        return view(name, values)
    array = np.asarray(values)
    if array.size > 0 and array.dtype.kind not in "iu":
        raise TypeError(f"{name} is {reprlib.repr(values)}, but needs 64-bit integers")
    return view(name, array.astype(np.int64))


def optional_indices(name: str, values: Indices | None) -> View | None:
    return None if values is None else indices(name, values)


def per_head(name: str, values: Sequence[float] | Array | None) -> View | None:
    """These are few, so lists and NumPy's default float64 are converted."""
    if isinstance(values, list | tuple | np.ndarray):
        values = np.asarray(values, np.float32)
    return None if values is None else view(name, values)


def dtype_name(dtype: object) -> str:
    """From a name, or a type of NumPy, PyTorch or MLX."""
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
