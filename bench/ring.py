"""Perplexity and memory with a ring, against reading each window anew: python -m bench.ring"""

import math
import resource
import statistics
from pydoc_data.topics import topics

import numpy as np

import foveal
from foveal import _native
from foveal._cli.options import DEFAULT_MODEL
from foveal._cli.perplexity import log_probabilities

_TOKENS = 20_000
_RING = 512
_STRIDE = 64  # tokens scored from one fresh window


def in_a_ring(tokens: list[int], keep: int) -> None:
    rows = log_probabilities(foveal.LLM(DEFAULT_MODEL, ring=_RING, keep=keep)._model, tokens[:-1])
    surprises, peaks = [], []
    for token, row in zip(tokens[1:], rows, strict=True):
        surprises.append(-float(row[token]))
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print(
        f"keep {keep}: perplexity {math.exp(statistics.mean(surprises)):.2f};"
        f" peak memory {peaks[2000]:.0f} MB after 2,000 tokens, {peaks[-1]:.0f} MB at the end"
    )


def anew(llm: foveal.LLM, tokens: list[int]) -> None:
    surprises: list[float] = []
    for first in range(0, len(tokens) - 1, _STRIDE):
        end = min(first + _STRIDE, len(tokens) - 1)
        window = tokens[max(end - _RING, 0) : end]
        generation = _native.Generation(window, llm._model.info.sampling, 0, [])
        generation.logits_from = len(window) - (end - first)
        steps = [step.take_logits() for step in llm._model.engine.run(generation)]
        logits = np.concatenate(steps).reshape(end - first, -1)
        for token, row in zip(tokens[first + 1 : end + 1], logits, strict=True):
            surprises.append(float(np.log(np.exp(row - row[token]).sum())))
    print(f"each window anew: perplexity {math.exp(statistics.mean(surprises)):.2f}")


def main() -> None:
    llm = foveal.LLM(DEFAULT_MODEL)
    text = "\n".join(dict.fromkeys(topics.values()))
    tokens = llm._model.require_tokenizer("text").encode(text)[:_TOKENS]
    for keep in (4, 0):
        in_a_ring(tokens, keep)
    anew(llm, tokens)


if __name__ == "__main__":
    main()
