"""Speculative decoding beside plain decoding and llama.cpp's: python -m bench.speculation"""

import argparse
import contextlib
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import foveal
from bench.llama_server import llama_server
from bench.report import machine, markdown
from foveal._cli.options import DEFAULT_MODEL
from foveal._hub import find_model
from foveal._request import Request

CODE = [
    f"Write {task}. Give only the code."
    for task in (
        "a Python function that merges two sorted lists",
        "a Python class for a stack with push, pop and peek",
        "a binary search in Python, with a docstring",
        "a Python function that counts the words in a file",
        "a C function that reverses a linked list",
        "a JavaScript function that removes duplicates from an array",
        "a Python function that tests whether a number is prime, and three tests of it",
        "a breadth-first search over a graph in Python",
        "a Java class for a bank account with deposit and withdraw",
        "a Python script that reads a CSV file and prints the mean of each column",
        "a quicksort in Python",
        "a Python decorator that times a function",
    )
]
PROSE = [
    "Why is the sky blue?",
    "Tell me a short story about a lighthouse keeper.",
    "What caused the fall of the Roman Empire?",
    "How do vaccines work?",
    "Write an email that asks a landlord to mend a leak.",
    "What are the benefits of regular exercise?",
    "Explain inflation to a child.",
    "Describe a walk through a forest in autumn.",
    "How should I prepare for a job interview?",
    "What is the difference between weather and climate?",
    "Why do cats purr?",
    "Summarize the plot of Hamlet.",
]
TASKS = {"code": (CODE, 0.0), "prose": (PROSE, 0.0), "prose, sampled at 0.7": (PROSE, 0.7)}

Decode = Callable[[str, float], tuple[int, float]]
"""From a question and a temperature to the tokens after the first, and their seconds."""


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


class Ours:
    def __init__(self, llm: foveal.LLM, tokens: int) -> None:
        self.llm, self.tokens = llm, tokens
        self.replies: list[foveal.Completion] = []

    def begin(self, question: str, temperature: float) -> Request:
        """Up to the first token."""
        request = self.llm._model.start(
            chat(question), {"max_tokens": self.tokens, "temperature": temperature, "seed": 0}
        )
        while not request.token_ids:
            request.advance()
        return request

    def __call__(self, question: str, temperature: float) -> tuple[int, float]:
        request = self.begin(question, temperature)
        start = time.perf_counter()
        self.replies.append(request.complete())
        return len(request.token_ids) - 1, time.perf_counter() - start


def of_llama(post: Callable[[dict[str, Any]], Any], tokens: int) -> Decode:
    def decode(question: str, temperature: float) -> tuple[int, float]:
        body = {"messages": chat(question), "max_tokens": tokens, "temperature": temperature}
        timings = post(body | {"seed": 0, "top_k": 0, "top_p": 1, "min_p": 0})["timings"]
        return timings["predicted_n"] - 1, timings["predicted_ms"] / 1000

    return decode


def speeds(decoders: dict[str, Decode], questions: list[str], temperature: float) -> list[float]:
    """They take turns at each question, since a machine's speed drifts."""
    samples = [[decode(each, temperature) for decode in decoders.values()] for each in questions]
    tokens, seconds = np.sum(samples, 0).T
    return list(tokens / seconds)


def speeds_by_step(engines: Sequence[Ours], questions: list[str]) -> list[float]:
    """They take turns at each step. Turns of whole replies leave a tenth of noise in each."""
    totals = np.zeros([len(engines), 2])
    for question in questions:
        requests = [engine.begin(question, 0) for engine in engines]
        while going := [each for each in requests if each.finish_reason is None]:
            behind = min(going, key=lambda each: len(each.token_ids))
            start = time.perf_counter()
            behind.advance()
            totals[requests.index(behind), 1] += time.perf_counter() - start
        for total, engine, request in zip(totals, engines, requests, strict=True):
            engine.replies.append(request.complete())
            total[0] += len(request.token_ids) - 1
    return list(totals[:, 0] / totals[:, 1])


def useless_draft(draft: Path, folder: Path) -> Path:
    """The same safetensors, with the embedding's rows in reverse order."""
    import safetensors.torch

    shutil.copy(draft / "config.json", folder)
    tensors = safetensors.torch.load_file(draft / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


def together(llms: Sequence[foveal.LLM], clients: int, tokens: int) -> list[float]:
    """With the reading of the prompts, since replies begin during that."""
    totals = np.zeros([len(llms), 2])
    for turn in range(2):
        prompts = [chat(f"{turn}. {each}") for each in (CODE + PROSE)[:clients]]
        for total, llm in list(zip(totals, llms, strict=True))[:: (-1) ** turn]:
            start = time.perf_counter()
            replies = llm.generate_batch(prompts, max_tokens=tokens, temperature=0)
            total += sum(len(each.token_ids) for each in replies), time.perf_counter() - start
    return list(totals[:, 0] / totals[:, 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default=DEFAULT_MODEL, help="with one file of safetensors")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--prompts", type=int, default=12, help="of each kind")
    parser.add_argument("--llama", nargs=3, type=Path, metavar=("SERVER", "MODEL", "DRAFT"))
    parser.add_argument("--llama-flags", default="--spec-type draft-simple", help="how it drafts")
    flags = parser.parse_args()

    def load(draft: Path | None) -> Ours:
        return Ours(
            foveal.LLM(flags.model, quantize="q8_0", context=2048, draft=draft), flags.tokens
        )

    plain, drafting = load(None), load(find_model(flags.draft))
    decoders: dict[str, Decode] = {"No draft": plain, "Draft": drafting}
    with contextlib.ExitStack() as cleanup:
        if flags.llama:
            program, model, draft = flags.llama
            own = ["-m", model, "-md", draft, "-c", 2048, "-np", 1, *flags.llama_flags.split()]
            post = cleanup.enter_context(llama_server(program, own))
            decoders["llama.cpp"] = of_llama(post, flags.tokens)
        lines = [["Task", *decoders, "Gain", "Accepted"]]

        def report(
            task: str, found: list[float], replies: Sequence[foveal.Completion] = ()
        ) -> None:
            cells = [f"{each:.1f}" for each in found] + [""] * (len(decoders) - len(found))
            accepted = sum(each.accepted_draft_tokens for each in replies)
            share = f"{accepted} of {sum(each.draft_tokens for each in replies)}" * bool(replies)
            lines.append([task, *cells, f"{found[1] / found[0]:.2f}\N{MULTIPLICATION SIGN}", share])
            print(*lines[-1], sep=", ", file=sys.stderr, flush=True)

        for task, (questions, temperature) in TASKS.items():
            found = speeds(decoders, questions[: flags.prompts], temperature)
            report(task, found, drafting.replies[-flags.prompts :])
        if plain.replies != drafting.replies:
            sys.exit("drafting changed a reply")
        report("16 clients", together([plain.llm, drafting.llm], 16, flags.tokens // 2))
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        useless = load(useless_draft(find_model(flags.draft), folder))
        found = speeds_by_step([plain, useless], PROSE[: flags.prompts])
        report("prose, with a useless draft", found, useless.replies)
    print(f"Tokens per second on {machine()}\n\n{markdown(lines)}")


if __name__ == "__main__":
    main()
