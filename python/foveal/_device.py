"""Arrays that stay on a GPU."""

import atexit
import contextlib
import functools
import importlib.util
import operator
from collections.abc import Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal import _native
from foveal._arrays import Array, Library, dtype_name, export, view
from foveal._native import View

_WGPU_VERSION = "0.33.0"  # as in pyproject.toml: its library must match the headers of the build

_Index: TypeAlias = int | slice | EllipsisType


def checked_device(device: object) -> str:
    """The name of a device, whose runtime is then ready to load."""
    name = str(device)
    if name not in ("auto", "cpu", "cuda", "webgpu"):
        hint = "; CUDA_VISIBLE_DEVICES chooses among GPUs" if name.startswith("cuda") else ""
        raise ValueError(f"device is {name!r}, but must be 'auto', 'cpu', 'cuda' or 'webgpu'{hint}")
    if name == "webgpu":
        _find_wgpu()
    return name


@functools.cache
def _find_wgpu() -> None:
    from importlib.metadata import version  # slow to import

    package = importlib.util.find_spec("wgpu")
    if package is None or package.origin is None or version("wgpu") != _WGPU_VERSION:
        raise RuntimeError(f"WebGPU needs its runtime: pip install wgpu=={_WGPU_VERSION}")
    resources = Path(package.origin).with_name("resources")
    _native.load_webgpu_from(str(next(resources.glob("*wgpu_native*"), resources)))
    atexit.register(_finish)


def _finish() -> None:
    """A driver that is still at work can crash as the process takes it down."""
    with contextlib.suppress(RuntimeError):
        _native.synchronize("webgpu")


def synchronize(device: str) -> None:
    """Waits for all the work that is queued on a device."""
    _native.synchronize(checked_device(device))


def devices() -> list[str]:
    """Those that can be used here, with the name of each adapter."""
    found = ["cpu"]
    for device in ("webgpu", "cuda"):
        with contextlib.suppress(RuntimeError):
            found.append(f"{device} ({_native.device_name(checked_device(device))})")
    return found


class _OnDevice(Library):
    def view(self, name: str, array: "DeviceArray", writable: bool) -> View:
        return array._view

    def export(self, result: View, like: Array) -> "DeviceArray":
        return DeviceArray._of(result)


class DeviceArray:
    """A copy of an array on a GPU. Functions that are given these run there, and return them.

    Indexing with integers and slices gives views, and assigning to those copies into them.
    """

    _foveal_library = _OnDevice()

    def __init__(self, array: Array, device: str = "webgpu") -> None:
        source = view("array", array)
        self._view = _native.empty(source.shape, source.dtype, _gpu(device))
        _native.copy(source, self._view)

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: object = "float32", device: str = "webgpu") -> Self:
        return cls._of(_native.empty(list(shape), dtype_name(dtype), _gpu(device)))

    @classmethod
    def _of(cls, own: View) -> Self:
        array = cls.__new__(cls)
        array._view = own
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._view.shape)

    @property
    def dtype(self) -> str:
        return self._view.dtype

    @property
    def device(self) -> str:
        return self._view.device

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, once the work that is queued is done."""
        host = _native.empty(self._view.shape, self.dtype, "cpu")
        _native.copy(self._view, host)
        return export(host, np.empty(0))

    def copy_to(self, out: Array) -> Array:
        """Likewise, into an array of any library, which is returned."""
        _native.copy(self._view, view("out", out, True))
        return out

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"an array on {self.device} reaches the host only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __getitem__(self, key: _Index | tuple[_Index, ...]) -> Self:
        shape, part = self.shape, self._view
        indices = list(key) if isinstance(key, tuple) else [key]
        if any(index is ... for index in indices):
            place = [index is ... for index in indices].index(True)
            indices[place : place + 1] = [slice(None)] * (len(shape) - len(indices) + 1)
        if len(indices) > len(shape):
            raise IndexError(f"there are {len(indices)} indices for the shape {shape}")
        for axis, index in reversed(list(enumerate(indices))):
            if isinstance(index, slice):
                chosen = range(shape[axis])[index]
                start, step = (
                    (chosen.start, chosen.step) if len(chosen) > 1 else (min(chosen, default=0), 1)
                )
                part = _native.take(part, axis, start, len(chosen), step)
                continue
            if isinstance(index, bool):
                raise TypeError(f"an index is {index}, but must be an integer or a slice")
            number = operator.index(index)  # type: ignore[arg-type]
            if not -shape[axis] <= number < shape[axis]:
                raise IndexError(f"index {number} is outside axis {axis} of the shape {shape}")
            part = _native.take(part, axis, number % shape[axis], None, 1)
        return self._of(part)

    def __setitem__(self, key: _Index | tuple[_Index, ...], array: Array) -> None:
        _native.copy(view("array", array), self[key]._view)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"


def _gpu(device: str) -> str:
    if (name := checked_device(device)) in ("auto", "cpu"):
        raise ValueError(f"device is {name!r}, but must be 'cuda' or 'webgpu'")
    return name
