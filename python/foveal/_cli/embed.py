"""`foveal embed`."""

import collections
import contextlib
import json
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import numpy as np
from typer import Argument, Option

import foveal
from foveal._cli import options
from foveal._cli.display import note
from foveal._encoder import Encoder, Vectors
from foveal._files import read_lines
from foveal._progress import progress

_JSON_LINES = (".jsonl", ".ndjson")


def embed(
    model: Annotated[str, Argument(help=options.MODEL_HELP)] = options.DEFAULT_EMBEDDER,
    file: Annotated[
        Path,
        Option("--file", "-f", help="A text on each line, or JSON Lines. - is standard input."),
    ] = Path("-"),
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A .npy file, or JSON Lines. Default: print those."),
    ] = None,
    field: Annotated[
        str | None,
        Option(help="Read JSON Lines, whose texts have this key. Default for .jsonl: text."),
    ] = None,
    prompt_name: Annotated[str | None, Option(help="One of the model's, such as query.")] = None,
    truncate: Annotated[bool, Option(help="Cut texts that are too long, or else fail.")] = True,
    device: Annotated[str, Option(help="cpu, cuda or webgpu. auto is the CPU.")] = "auto",
    quantize: Annotated[str | None, Option(help="int8, q8_0 or q4_k.")] = None,
    exact: Annotated[bool, Option("--exact", help="Multiply in float32 alone.")] = False,
    threads: options.Threads = None,
) -> None:
    """Turn each line of a file into a vector."""
    if file == Path("-") and sys.stdin.isatty():
        raise ValueError("there is nothing to embed: give -f FILE, or pipe lines in")
    if output is not None and output.exists() and file.exists() and output.samefile(file):
        raise ValueError(f"{output} is both the input and the output")
    if field is None and file.suffix.lower() in _JSON_LINES:
        field = "text"
    foveal.set_threads(threads)
    encoder = Encoder(model, reranks=False, device=device, quantize=quantize, exact=exact)
    records: collections.deque[dict[str, Any]] = collections.deque()

    def texts() -> Iterator[str]:
        for text, record in _entries(file, field):
            records.append(record)
            yield text

    start, done = time.perf_counter(), 0
    as_array = output is not None and output.suffix.lower() == ".npy"
    with _written_whole(output) as out, progress("embedding") as update:
        if as_array:
            _write_header(out, 0, encoder.info.size)
        for vectors in encoder.stream(texts(), encoder.prompt(prompt_name), truncate):
            own = [records.popleft() for _ in vectors]
            out.write(vectors.tobytes() if as_array else _json_lines(own, vectors))
            update(done := done + len(vectors), None)
        if as_array:
            _write_header(out, done, encoder.info.size)
    note(f"{done} texts, {done / (time.perf_counter() - start):.0f} texts/s")


def _entries(file: Path, field: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each text, and what goes out beside its vector. Only JSON Lines skip blank lines."""
    for number, line in enumerate(read_lines(file), 1):
        if field is None:
            yield line, {"text": line}
        elif line.strip():
            try:
                value = json.loads(line)
            except (json.JSONDecodeError, RecursionError) as error:
                raise ValueError(f"{file}, line {number}, is not valid JSON: {error}") from None
            record = value if isinstance(value, dict) else {field: value}
            if not isinstance(record.get(field), str):
                raise ValueError(f"{file}, line {number}, has no string as {field!r}; see --field")
            yield record[field], record


def _json_lines(records: Iterable[dict[str, Any]], vectors: Vectors) -> bytes:
    rounded = vectors.astype(str).astype(float).tolist()  # to the digits that float32 has
    return "".join(
        json.dumps(record | {"embedding": vector}) + "\n"
        for record, vector in zip(records, rounded, strict=True)
    ).encode()


def _write_header(out: BinaryIO, rows: int, size: int) -> None:
    """NumPy pads it, so that it has the same length for any number of rows."""
    out.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, size)}
    np.lib.format.write_array_header_1_0(out, header)


@contextlib.contextmanager
def _written_whole(path: Path | None) -> Iterator[BinaryIO]:
    """A failure leaves any earlier file as it was."""
    if path is None:
        yield sys.stdout.buffer
        return
    is_device = path.exists() and not path.is_file()
    path = path if is_device else path.resolve()
    partial = path if is_device else path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as out:
            yield out
        if not is_device:
            partial.replace(path)
    finally:
        if not is_device:
            partial.unlink(missing_ok=True)
