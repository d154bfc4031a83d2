"""Exact attention for language models, and an inference engine on top of it."""

from foveal import _native
from foveal._attention import attention, select_keys
from foveal._device import DeviceArray, synchronize
from foveal._embedding import Embedder, Reranker
from foveal._llm import LLM
from foveal._native import WorkItem
from foveal._ops import TiledMask, classify_mask, gated_delta_rule, merge_states, softcap
from foveal._options import Rotary
from foveal._package import get_include
from foveal._plans import (
    AttentionPlan,
    LatentAttentionPlan,
    PageTable,
    RaggedKeys,
    SharedPrefix,
    append_kv,
)
from foveal._reply import Completion, Logprob, Piece
from foveal._runtime import instruction_set, set_threads, threads

__version__: str = _native.version()

__all__ = [
    "LLM",
    "AttentionPlan",
    "Completion",
    "DeviceArray",
    "Embedder",
    "LatentAttentionPlan",
    "Logprob",
    "PageTable",
    "Piece",
    "RaggedKeys",
    "Reranker",
    "Rotary",
    "SharedPrefix",
    "TiledMask",
    "WorkItem",
    "append_kv",
    "attention",
    "classify_mask",
    "gated_delta_rule",
    "get_include",
    "instruction_set",
    "merge_states",
    "select_keys",
    "set_threads",
    "softcap",
    "synchronize",
    "threads",
]
