"""OpenVINO GenAI, which reads GGUF files of a few families if they have a tokenizer."""

import json
import random
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np

import foveal
from bench.llama_tools import Test


class OpenVino:
    def tokens_per_second(self, model: Path, cache: str, test: Test) -> float:
        """In a process of its own, so that its threads end with it."""
        command = [sys.executable, "-m", __name__, str(model), cache, json.dumps(asdict(test))]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return float(output.splitlines()[-1])


def _measure(model: str, cache: str, test: Test) -> float:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so it sends nothing
    import openvino
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(
        model,
        "CPU",
        INFERENCE_NUM_THREADS=foveal.threads(),
        KV_CACHE_PRECISION={"q8_0": "u8"}.get(cache, cache),
        ATTENTION_BACKEND="PA" if test.batch == 1 else "SDPA",  # the paged one takes no batch
    )
    shape = (test.batch, max(test.prompt, 1))
    for length in (min(shape[1], 512), shape[1]):  # the first warms it up
        ids = np.reshape(random.choices(range(100, 30000), k=test.batch * length), (test.batch, -1))
        metrics = pipeline.generate(
            openvino.Tensor(ids), max_new_tokens=test.generate + 1, ignore_eos=True, do_sample=False
        ).perf_metrics
    if test.generate:
        return float(1e3 / metrics.get_tpot().mean)  # which counts the tokens of every sequence
    return float(1e3 * test.prompt / metrics.get_ttft().mean)


if __name__ == "__main__":
    print(_measure(sys.argv[1], sys.argv[2], Test(**json.loads(sys.argv[3]))))
