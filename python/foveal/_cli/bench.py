"""`foveal bench`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from foveal import _native
from foveal._cli import options
from foveal._cli.display import describe
from foveal._cli.loading import Loading
from foveal._speed import Speed, SpeedTest


def bench(
    model: options.ModelName = options.DEFAULT_MODEL,
    prompt: Annotated[str, Option(help="Prompt lengths to prefill; 0 for none.")] = "512",
    generate: Annotated[str, Option(help="Numbers of tokens to decode; 0 for none.")] = "32",
    depth: Annotated[str, Option(help="Tokens in the cache before decoding.")] = "0",
    batch: Annotated[str, Option(help="Numbers of sequences at once.")] = "1",
    repeat: Annotated[int, Option(min=1, help="Runs of each test; the median counts.")] = 3,
    profile: Annotated[
        bool, Option("--profile", help="Time each op, and project more cores.")
    ] = False,
    as_json: options.AsJson = False,
    *,
    loading: Loading,
) -> None:
    """Measure prefill and decode. Lists take commas: --prompt 512,4096."""
    batches = options.numbers("--batch", batch, 1, _native.MAX_STEP_SEQUENCES)
    llm = loading.load(model)
    prompts = options.numbers("--prompt", prompt, 0, llm.context)
    lengths = options.numbers("--generate", generate, 0, llm.context)
    depths = options.numbers("--depth", depth, 0, llm.context - 1)
    describe(model, llm)
    test = SpeedTest(llm, repeat, profile)

    speeds = [test.prefill(tokens, size) for tokens in prompts if tokens for size in batches]
    speeds += [
        test.decode(tokens, start, size)
        for tokens in lengths
        if tokens
        for start in depths
        for size in batches
    ]
    if as_json:
        rows = [
            {key: value for key, value in asdict(each).items() if value != []} for each in speeds
        ]
        print(json.dumps(rows, indent=2))
        return
    print("test      tokens   depth   batch   tokens/s    GB/s  of limit")
    for speed in speeds:
        _print(speed)


def _print(speed: Speed) -> None:
    print(
        f"{speed.test:8}{speed.tokens:8}{speed.depth:8}{speed.batch:8}"
        f"{speed.tokens_per_second:11.1f}{speed.gigabytes_per_second:8.1f}{_share(speed.share_of_limit)}"
    )
    total = sum(op.seconds for op in speed.profile)
    for op in speed.profile:
        print(
            f"  {op.name:21}{op.seconds * 1e3:9.1f} ms{op.seconds / total:8.1%} of time"
            f"{_share(op.share_of_limit):10}{op.serial_seconds * 1e3:9.2f} ms serial,"
            f" largest item {op.largest_item_seconds * 1e6:.0f} µs"
        )
    if speed.projections:
        each = ", ".join(f"{one.efficiency:.0%} on {one.cores} cores" for one in speed.projections)
        print(f"  projected efficiency, bandwidth aside: {each}")


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:10.0%}"
