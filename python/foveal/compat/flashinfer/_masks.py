"""FlashInfer's custom masks: each request's Q by K bits, row-major, one request after another."""

import torch
from torch import Tensor


def dense_mask(
    flat: Tensor | None, packed: Tensor | None, queries: Tensor, keys: Tensor
) -> Tensor | None:
    """[all queries, longest K], from the counts of each request. Packed bits begin at the lowest,
    and each request at a new byte."""
    name, given = ("custom_mask", flat) if packed is None else ("packed_custom_mask", packed)
    if given is None:
        return None
    sizes = queries.long() * keys.long()
    stored = sizes if packed is None else (sizes + 7) // 8
    if given.numel() != stored.sum():
        raise ValueError(f"{name} has {given.numel()} entries, but needs {int(stored.sum())}")
    blocks = []
    for part, rows, columns in zip(
        given.flatten().split(stored.tolist()),  # type: ignore[no-untyped-call]
        queries.tolist(),
        keys.tolist(),
        strict=True,
    ):
        if packed is not None:
            shifts = torch.arange(8, dtype=part.dtype, device=part.device)
            part = (part[:, None] >> shifts & 1).flatten()[: rows * columns]
        blocks.append(
            torch.nn.functional.pad(part.bool().view(rows, columns), (0, int(keys.max()) - columns))
        )
    return torch.cat(blocks) if blocks else None


def items_mask(
    prefixes: Tensor, places: Tensor, stride: int, queries: Tensor, keys: Tensor
) -> Tensor:
    """The custom mask of multi-item scoring: a token sees the prefix, and its own item so far.

    `places` has each token's place in its item, where 0 is a delimiter, `stride` to a request.
    """
    parts = []
    for request, (prefix, rows, columns) in enumerate(
        zip(prefixes.flatten().tolist(), queries.tolist(), keys.tolist(), strict=True)
    ):
        key = torch.arange(columns, device=places.device)
        query = torch.arange(columns - rows, columns, device=places.device)[:, None]
        place = places.flatten().long()[request * stride + (query - prefix).clamp(min=0)]
        parts.append(((key <= query) & ((key < prefix) | (key > query - place))).flatten())
    return torch.cat(parts)
