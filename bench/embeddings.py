"""Embeddings beside the peers, which take turns: python -m bench.embeddings [--llama BIN GGUF]"""

import argparse
import contextlib
import random
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime
import openvino
import tokenizers
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

import foveal
from bench.llama_server import llama_server
from bench.report import machine, markdown

MODEL, EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
QUERY = "how do I catch an exception in a loop"
BATCHES = (1, 4, 8, 32)  # of which each peer gets its best

Embed = Callable[[list[str]], Any]


def mixed_texts(count: int) -> list[str]:
    """Paragraphs of Python's manual, from a few tokens to about 200."""
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    fitting = sorted(each for each in paragraphs if 10 < len(each) < 800 and each[0].isalpha())
    return random.Random(0).sample(fitting, count)


def in_sorted_batches(run: Callable[[dict[str, Any]], Any], size: int) -> Embed:
    """For an exported model. Sorting by tokens leaves little padding."""
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def embed(texts: list[str]) -> Any:
        rows = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        out = np.empty((len(rows), 384), np.float32)
        for first in range(0, len(rows), size):
            own = order[first : first + size]
            width = len(rows[own[-1]])
            ids = np.array([rows[index] + [0] * (width - len(rows[index])) for index in own])
            mask = np.minimum(ids, 1)
            hidden = run({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            out[own] = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return out / np.linalg.norm(out, axis=1, keepdims=True)

    return embed


def peers(threads: int) -> dict[str, list[Embed]]:
    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu")
    exported = hf_hub_download(EXPORTED, "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(exported, options)
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(exported, "CPU", settings)
    return {
        "sentence-transformers": [partial(model.encode, batch_size=size) for size in BATCHES[1:]],
        "ONNX Runtime": [in_sorted_batches(lambda x: session.run(None, x)[0], n) for n in BATCHES],
        "OpenVINO": [in_sorted_batches(lambda x: compiled(x)[0], n) for n in BATCHES],
    }


def of_llama(post: Callable[[dict[str, Any]], Any]) -> Embed:
    return lambda texts: np.array([each["embedding"] for each in post({"input": texts})["data"]])


def seconds_of(embed: Embed, texts: list[str], repeats: int = 1) -> float:
    time.sleep(0.1)  # for the last engine's threads to stop spinning
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        embed(texts)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", nargs=2, metavar=("LLAMA_SERVER", "GGUF"))
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=13)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    texts, threads = mixed_texts(given.texts), foveal.threads()
    engines: dict[str, Embed] = {
        "foveal": foveal.Embedder(MODEL).embed,
        "foveal, exact": foveal.Embedder(MODEL, exact=True).embed,
    }
    for name, ways in peers(threads).items():
        ways[0]([QUERY])
        engines[name] = min(ways, key=lambda way: seconds_of(way, texts))
    with contextlib.ExitStack() as cleanup:
        if given.llama:
            program, model = given.llama
            server = llama_server(program, ["-m", model, "--embeddings"], "v1/embeddings")
            engines["llama.cpp"] = of_llama(cleanup.enter_context(server))
        vectors = {name: embed(texts) for name, embed in engines.items()}
        rounds = [
            [(seconds_of(each, texts), seconds_of(each, [QUERY], 15)) for each in engines.values()]
            for _ in range(given.rounds)
        ]
    times = np.array(rounds)
    ratios = np.median(times / times[:, :1], 0)  # within each round, since the machine drifts
    lines = [
        ["Engine", "Texts/s", "foveal's speedup", "One query, ms", "foveal's speedup", "Error"]
    ]
    for name, (bulk, query), gains in zip(engines, np.median(times, 0), ratios, strict=True):
        error = np.linalg.norm(vectors[name] - vectors["sentence-transformers"], axis=1).max()
        speeds = (
            f"{len(texts) / bulk:.0f}",
            f"{gains[0]:.2f}",
            f"{1e3 * query:.2f}",
            f"{gains[1]:.2f}",
        )
        lines.append([name, *speeds, f"{error:.1e}"])
    print(f"{len(texts)} texts on {machine()}\n\n{markdown(lines)}")


if __name__ == "__main__":
    main()
