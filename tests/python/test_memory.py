"""The memory that a model takes, and models that do not fit."""

import subprocess
import sys

import numpy as np
import pytest

import foveal
from checkpoints import random_tokens
from families import family_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TOKENS = random_tokens(20)


@pytest.fixture(scope="module")
def mostly_experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    model = family_model("qwen3_moe", num_experts=64, moe_intermediate_size=1024)
    model.save_pretrained(folder)  # 226 MB
    return folder


def run_with(megabytes, folder):
    script = f"""
import foveal, foveal._text.tokenizer, numpy, re, resource
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + ({megabytes} << 20), resource.RLIM_INFINITY))
foveal.set_threads(2)
llm = foveal.LLM(".")
numpy.save("logits", llm.logits({TOKENS}))
print(llm._model.engine.info.experts_mapped)"""
    return subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )


def test_experts_are_read_from_the_file(mostly_experts):
    result = run_with(190, mostly_experts)
    assert result.stdout == "True\n", result.stderr
    wanted = foveal.LLM(mostly_experts).logits(TOKENS)
    assert np.array_equal(np.load(mostly_experts / "logits.npy"), wanted)


def test_refusal_names_the_bytes_needed_and_available(mostly_experts):
    message = run_with(3, mostly_experts).stderr.splitlines()[-1]
    assert message.startswith("MemoryError: the model needs")
    assert "are available (weights apart from the experts" in message


def test_loading_holds_the_weights_once(mostly_experts):
    script = """
import foveal, foveal._text.tokenizer, re
def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
foveal.set_threads(2)
before = kilobytes("VmRSS")
llm = foveal.LLM(".")
print((kilobytes("VmHWM") - before) * 1024 / llm._model.engine.footprint.weight_bytes)"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=mostly_experts)
    assert 0.9 < float(output) < 1.25


def test_lock(tiny_model):
    def locked_kilobytes():
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmLck"))

    llm = foveal.LLM(tiny_model, lock=True)
    assert locked_kilobytes() >= llm._model.engine.footprint.weight_bytes / 1024
    del llm
    assert locked_kilobytes() == 0
