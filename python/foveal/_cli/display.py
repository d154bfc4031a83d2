"""Text goes to standard output; progress and speed go to standard error."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

import foveal
from foveal._native import ModelInfo
from foveal._reply import Reply

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    _console.print(text, style="dim")


def describe(model: str, info: ModelInfo) -> None:
    note(
        f"{model}: {info.architecture}, {info.weight_dtype}, context {info.context},"
        f" {foveal.instruction_set()} on {foveal.threads()} threads"
    )


def show(reply: Reply, info: ModelInfo) -> None:
    """Runs a reply to its end."""
    start = time.perf_counter()
    pieces = []
    columns = ("prefill", BarColumn(), MofNCompleteColumn())
    with Progress(
        *columns, console=_console, transient=True, disable=not _console.is_terminal
    ) as bar:
        task = bar.add_task("", total=reply.prompt_tokens)
        while not reply.token_ids and not reply.finish_reason:
            pieces = reply.advance()
            bar.update(task, completed=reply.prefilled)
    prefilled = time.perf_counter()
    try:
        _write("".join(pieces))
        for piece in reply.pieces():
            _write(piece)
    finally:
        _write("\n")

    speeds = [
        f"prefill: {reply.prefilled} tokens, {reply.prefilled / (prefilled - start):.0f} tokens/s"
    ]
    if (steps := len(reply.token_ids) - 1) > 0:
        rate = steps / (time.perf_counter() - prefilled)
        step_bytes = info.weight_bytes + info.kv_bytes * (reply.prompt_tokens + steps / 2)
        speeds.append(
            f"decode: {steps + 1} tokens, {rate:.1f} tokens/s, {rate * step_bytes / 1e9:.1f} GB/s"
        )
    note("; ".join(speeds))
    if (
        reply.finish_reason == "length"
        and reply.prompt_tokens + len(reply.token_ids) == info.context
    ):
        note(f"the context of {info.context} tokens is full")


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
