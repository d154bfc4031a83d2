"""The answer goes to standard output; reasoning, progress and speed go to standard error."""

import sys
import time

import foveal
from foveal._engine import SharedEngine
from foveal._model import Model
from foveal._native import ENDLESS, ModelInfo
from foveal._progress import console, progress
from foveal._reply import Piece
from foveal._request import Request
from foveal._speed import step_bytes


def note(text: str) -> None:
    console.print(text, style="dim")


def describe(name: str, model: Model) -> None:
    info = model.info
    context = "no limit of length" if info.context == ENDLESS else f"context {info.context}"
    cpu = f"{foveal.instruction_set()} on {foveal.threads()} threads"
    device = cpu if info.device == "cpu" else info.device
    note(f"{name}: {info.architecture}, {model.quantization}, {context}, {device}")
    if info.gpu_layers and (info.gpu_layers < info.layers or info.cpu_experts):
        note(placement_of(info))
    if info.experts_mapped:
        note("the experts do not fit in memory, so they are read from the file, which is slower")


def placement_of(info: ModelInfo) -> str:
    layers = f"{info.gpu_layers} of {info.layers} layers on the GPU"
    experts = f"; the experts of the first {info.cpu_experts} on the CPU"
    return layers + experts * bool(info.cpu_experts)


def readable_bytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def show(reply: Request, engine: SharedEngine) -> None:
    """Runs a reply to its end."""
    start = time.perf_counter()
    pieces = []
    with progress("prefill") as update:
        while not reply.token_ids and not reply.finish_reason:
            pieces = reply.advance()
            update(reply.prefilled, reply.prompt_tokens)
    prefill_steps = reply.steps
    prefilled = time.perf_counter()
    try:
        _stream(reply, pieces)
    finally:
        reply.close()
        _write("\n")

    computed = reply.prefilled - reply.cached_tokens
    cached = f" after {reply.cached_tokens} cached" if reply.cached_tokens else ""
    speeds = [f"prefill: {computed} tokens{cached}, {computed / (prefilled - start):.0f} tokens/s"]
    if (tokens := len(reply.token_ids)) > 1:
        seconds = time.perf_counter() - prefilled
        each = step_bytes(engine.footprint, reply.prompt_tokens + tokens // 2)
        speeds.append(
            f"decode: {tokens} tokens, {(tokens - 1) / seconds:.1f} tokens/s,"
            f" {(reply.steps - prefill_steps) * each / seconds / 1e9:.1f} GB/s"
        )
    if reply.draft_tokens:
        speeds.append(
            f"{reply.accepted_draft_tokens} of {reply.draft_tokens} draft tokens accepted"
        )
    note("; ".join(speeds))
    if reply.finish_reason == "length" and reply.prompt_tokens + tokens == engine.info.context:
        note(f"the context of {engine.info.context} tokens is full")


def _stream(reply: Request, pieces: list[Piece]) -> None:
    shown, is_reasoning = 0, False
    while True:
        if thought := "".join(reply.reasoning[shown:]):
            console.print(thought, style="dim", end="")
            shown, is_reasoning = len(reply.reasoning), True
        if is_reasoning and pieces:
            note("\n")
            is_reasoning = False
        _write("".join(pieces))
        if reply.finish_reason:
            return
        pieces = reply.advance()


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
