"""What is measured, and the least time that it could take."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

Inputs: TypeAlias = tuple[Tensor, Tensor, Tensor]
Run: TypeAlias = Callable[[], Tensor]
"""Gives the output [B, Hq, Q, Dv]."""

BOUNDS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
PEER_BOUND = 0.05  # only that the answer is the same one: ggml sums values in float16
_BEYOND_CACHES = 200e6  # bytes


@dataclass(frozen=True)
class Workload:
    """Causal attention."""

    name: str
    query_heads: int
    kv_heads: int
    head_size: int
    queries: int
    keys: int
    batch: int = 1
    latent_size: int | None = None
    """The values are this many features of the keys."""
    window: int | None = None
    softcap: float | None = None
    documents: int | None = None
    """Causal blocks, given as a dense boolean mask."""
    dtype: torch.dtype = torch.bfloat16

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def shrunk(self, factor: int) -> "Workload":
        return replace(self, queries=max(self.queries // factor, 1), keys=self.keys // factor)

    def first_keys(self) -> Tensor:
        """[Q]: each query sees the keys from this one up to its own position."""
        positions = torch.arange(self.keys - self.queries, self.keys)
        if self.documents:
            return positions - positions % (self.keys // self.documents)
        return (positions - (self.window or self.keys) + 1).clamp(min=0)

    def mask(self, rows: Tensor | slice = slice(None)) -> Tensor:
        keys = torch.arange(self.keys)
        return (keys >= self.first_keys()[rows, None]) & (keys <= keys[-self.queries :][rows, None])

    def operations(self) -> float:
        scores = (torch.arange(self.keys - self.queries, self.keys) + 1 - self.first_keys()).sum()
        return (
            2.0 * int(scores) * self.batch * self.query_heads * (self.head_size + self.value_size)
        )

    def bytes(self) -> float:
        rows = self.query_heads * self.queries * (self.head_size + self.value_size)
        cache = self.kv_heads * self.keys * self.head_size * (1 if self.latent_size else 2)
        mask = self.queries * self.keys if self.documents else 0
        return float(self.batch * (rows + cache) * self.dtype.itemsize + mask)

    def limit(self, peak: float, bandwidth: float) -> float:
        return max(self.operations() / peak, self.bytes() / bandwidth)

    def inputs(self) -> Inputs:
        def random(heads: int, tokens: int) -> Tensor:
            return torch.randn(self.batch, heads, tokens, self.head_size, dtype=self.dtype)

        k = random(self.kv_heads, self.keys)
        v = k[..., : self.latent_size] if self.latent_size else random(self.kv_heads, self.keys)
        return random(self.query_heads, self.queries), k, v

    def copies(self, inputs: Inputs) -> list[Inputs]:
        """Enough to rotate among, so that no run finds its inputs in a cache."""
        q, k, v = inputs
        copies = [inputs]
        for _ in range(math.ceil(_BEYOND_CACHES / self.bytes()) - 1):
            keys = k.clone()
            values = keys[..., : self.latent_size] if self.latent_size else v.clone()
            copies.append((q.clone(), keys, values))
        return copies

    def error(self, inputs: Inputs, out: Tensor) -> float:
        """The worst head's relative L2 error against float64, in some rows of one request."""
        rows = torch.linspace(0, self.queries - 1, min(self.queries, 16)).long()
        q, k, v = (array[-1] for array in inputs)
        group = self.query_heads // self.kv_heads
        worst = []
        for head in range(self.kv_heads):
            heads = slice(head * group, (head + 1) * group)
            scores = q[heads, rows].double() @ k[head].double().T / math.sqrt(self.head_size)
            if self.softcap:
                scores = self.softcap * torch.tanh(scores / self.softcap)
            wanted = scores.masked_fill(~self.mask(rows), -math.inf).softmax(-1) @ v[head].double()
            difference = out[-1, heads, rows].double() - wanted
            worst.append((difference.norm(dim=(1, 2)) / wanted.norm(dim=(1, 2))).max())
        return float(torch.stack(worst).max())


_PREFILL = Workload("prefill", 32, 8, 128, 2048, 2048)

WORKLOADS = [
    _PREFILL,
    Workload("prefill-small", 9, 3, 64, 4096, 4096),
    Workload("chunk", 32, 8, 128, 128, 8192),
    Workload("capped-window", 16, 8, 256, 2048, 2048, window=512, softcap=50),
    Workload("documents", 16, 16, 64, 4096, 4096, documents=8),
    Workload("decode", 32, 8, 128, 1, 65536),
    Workload("decode-batch", 32, 8, 128, 1, 2048, batch=32),
    Workload("mla-decode", 128, 1, 576, 1, 8192, latent_size=512),
]

LARGE_GPU = [
    Workload("gpu-prefill", 32, 8, 128, 8192, 8192),
    Workload("gpu-decode", 64, 8, 128, 1, 8192, batch=32),
    Workload("gpu-decode-8", 64, 8, 128, 8, 8192, batch=32),
    Workload("gpu-latent", 16, 1, 576, 1, 4096, batch=128, latent_size=512),
]

OTHER_TYPES = [
    replace(_PREFILL, name=f"prefill-{name}", dtype=dtype)
    for name, dtype in (("f32", torch.float32), ("f16", torch.float16))
]
