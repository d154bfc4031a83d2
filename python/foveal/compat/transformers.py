"""Importing this registers attn_implementation="foveal" with transformers."""

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from foveal.compat._torch_op import attend

__all__: list[str] = []


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **ignored: object,
) -> tuple[Tensor, None]:
    if dropout != 0:
        raise ValueError(f"dropout is {dropout}, but must be 0; call model.eval()")
    # The mask holds causality and any window. It is left out only where top-left alignment is
    # right, or where a single query sees every key.
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    causal = is_causal and attention_mask is None and query.shape[2] > 1
    mask = None if attention_mask is None else attention_mask[..., : key.shape[2]]
    if position_bias is not None:
        if mask is not None and mask.dtype == torch.bool:
            mask = position_bias.masked_fill(~mask, -torch.inf)
        else:
            mask = position_bias if mask is None else position_bias + mask
    out = attend(
        query.expand(key.shape[0], -1, -1, -1) if query.shape[0] == 1 else query,
        key,
        value,
        mask=mask,
        scale=scaling,
        causal_offset=0 if causal else None,
        softcap=softcap,
        sinks=s_aux,
        tokens_first=True,
    )
    return out.transpose(1, 2), None


AttentionInterface.register("foveal", _attention)
AttentionMaskInterface.register("foveal", sdpa_mask)
