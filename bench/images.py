"""The first token after a picture, beside the peers, which take turns: python -m bench.images"""

import argparse
import base64
import contextlib
import io
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import foveal
from bench.llama_server import llama_server
from bench.report import machine, markdown
from foveal._hub import find_model

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this picture?"

Answer = Callable[[bytes], object]
"""From a file's bytes to the first token."""


def picture(seed: int) -> bytes:
    """Each is new, and has no two tiles alike, so no cache can help."""
    values = np.random.default_rng(seed).integers(256, size=(48, 64, 3), dtype=np.uint8)
    Image.fromarray(values).resize((1024, 768)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def chat(image: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]


def ours(model: str, quantize: str | None) -> Answer:
    llm = foveal.LLM(model, quantize=quantize)
    return lambda file: llm.generate(chat({"type": "image", "image": file}), max_tokens=1)


def of_transformers(name: str, dtype: torch.dtype) -> Answer:
    library: Any = transformers
    processor = library.AutoProcessor.from_pretrained(find_model(name))
    model = library.AutoModelForImageTextToText.from_pretrained(find_model(name), dtype=dtype)
    text = processor.apply_chat_template(chat({"type": "image"}), add_generation_prompt=True)

    def answer(file: bytes) -> object:
        inputs = processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=1)

    return answer


def of_llama(post: Callable[[dict[str, Any]], Any]) -> Answer:
    def answer(file: bytes) -> object:
        url = f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"
        messages = chat({"type": "image_url", "image_url": {"url": url}})
        return post({"messages": messages, "max_tokens": 1})

    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--llama", nargs=3, type=Path, action="append", metavar=("SERVER", "MODEL", "MMPROJ")
    )
    flags = parser.parse_args()
    torch.set_num_threads(foveal.threads())
    engines = {
        "foveal": ours(flags.model, None),
        "foveal, int8": ours(flags.model, "int8"),
        "transformers, bfloat16": of_transformers(flags.model, torch.bfloat16),
        "transformers, float32": of_transformers(flags.model, torch.float32),
    }
    with contextlib.ExitStack() as cleanup:
        for program, model, mmproj in flags.llama or []:
            own = ["-m", model, "--mmproj", mmproj, "-c", 2048, "-np", 1]
            post = cleanup.enter_context(llama_server(program, own))
            engines[f"llama.cpp, {mmproj.name}"] = of_llama(post)
        seconds: dict[str, list[float]] = {name: [] for name in engines}
        for seed in range(flags.rounds + 1):
            file = picture(seed)
            for name, answer in engines.items():
                start = time.perf_counter()
                answer(file)
                seconds[name].append(time.perf_counter() - start)
            print(*(f"{each[-1]:.2f}" for each in seconds.values()), file=sys.stderr, flush=True)

    lines = [["Engine", "First picture", "Later ones", "Over foveal"]]
    for name, (first, *later) in seconds.items():
        ratio = statistics.median(np.divide(later, seconds["foveal"][1:]))
        lines.append([name, f"{first:.2f}", f"{statistics.median(later):.2f}", f"{ratio:.2f}"])
    print(f"Seconds to the first token on {machine()}\n\n{markdown(lines)}")


if __name__ == "__main__":
    main()
