"""`foveal perplexity`: how well a model predicts a text, and how far it is from another."""

import contextlib
import json
from collections.abc import Generator
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from typer import Option

from foveal import _native
from foveal._cli import options, ranks
from foveal._cli.display import describe
from foveal._cli.loading import Loading
from foveal._files import read_text
from foveal._model import Model
from foveal._progress import progress

DEFAULT_WINDOW = 2048


def log_probabilities(llm: Model, tokens: list[int]) -> Generator[NDArray[np.float32], None, None]:
    """Of what follows each token, holding only one step's logits at a time."""
    generation = _native.Generation(tokens, llm.info.sampling, 0, [])
    generation.logits_from = 0
    for step in llm.engine.run(generation):
        for row in step.take_logits().reshape(-1, llm.info.vocabulary):
            row -= row.max()
            yield row - np.log(np.exp(row).sum())


def _windows(llm: Model, text: str, size: int) -> list[list[int]]:
    """Each begins with the BOS, if the model has one."""
    tokenizer = llm.require_tokenizer("text")
    opening = tokenizer.encode("")
    tokens = tokenizer.encode(text)[len(opening) :]
    step = size - len(opening)
    windows = [opening + tokens[first : first + step] for first in range(0, len(tokens), step)]
    if not windows or len(windows[0]) < 2:
        raise ValueError("the text is too short: it leaves no token to predict")
    return windows


def perplexity(
    file: Annotated[Path, Option("--file", "-f", help="UTF-8 text; - is standard input.")],
    model: options.ModelName = options.DEFAULT_MODEL,
    reference: Annotated[
        str | None, Option(help="A model to measure KL divergence from. It loads with no options.")
    ] = None,
    window: Annotated[
        int | None,
        Option(min=2, help=f"Tokens read together. Default: {DEFAULT_WINDOW}, or all with a ring."),
    ] = None,
    as_json: options.AsJson = False,
    *,
    loading: Loading,
) -> None:
    """Measure perplexity on a text, and KL divergence from a reference model."""
    if reference is not None and ranks.launched():
        raise ValueError("ranks share only one model, so they take no --reference")
    text = read_text(file)
    llm = loading.load(model)
    describe(model, llm)
    models = [llm]
    if reference is not None:
        models.append(Loading(threads=loading.threads).load(reference))
        sizes = [each.info.vocabulary for each in models]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the model has {sizes[0]} tokens, but the reference has {sizes[1]}")
    longest = min(each.context for each in models)
    if window is not None and window > longest:
        raise ValueError(f"--window is {window}, but the context holds only {longest}")
    windows = _windows(
        llm, text, window or (longest if loading.options["ring"] else min(longest, DEFAULT_WINDOW))
    )

    totals = np.zeros(4)  # the surprise of each model, the divergence, and agreements
    done, count = 0, sum(len(tokens) - 1 for tokens in windows)
    with progress("reading") as update:
        for tokens in windows:
            with contextlib.ExitStack() as cleanup:
                streams = [
                    cleanup.enter_context(contextlib.closing(log_probabilities(each, tokens[:-1])))
                    for each in models
                ]
                for token, *rows in zip(tokens[1:], *streams, strict=True):
                    own, other = rows[0], rows[-1]
                    divergence = (np.exp(other) * (other - own)).sum() if reference else 0
                    totals += (
                        -own[token],
                        -other[token],
                        divergence,
                        own.argmax() == other.argmax(),
                    )
                    update(done := done + 1, count)
    if not np.isfinite(totals).all():
        raise FloatingPointError("the model's logits are not finite")

    means = totals / count
    facts = {"tokens": count, "perplexity": np.exp(means[0])}
    if reference is not None:
        facts |= {
            "reference_perplexity": np.exp(means[1]),
            "mean_kl": means[2],
            "same_top": means[3],
        }
    lines = (f"{name.replace('_', ' ')}: {value:.6g}" for name, value in facts.items())
    print(json.dumps(facts, indent=2) if as_json else "\n".join(lines))
