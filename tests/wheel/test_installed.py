"""An installed wheel, as its users meet it on any system. It needs CMake and a C compiler."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import foveal

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def output_of(*command, **options):
    return subprocess.check_output(command, encoding="utf-8", **options).strip()


def command(*arguments, **options):
    return output_of(sys.executable, "-m", "foveal", *arguments, **options)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """Runs one of the C examples, which are built against the wheel alone."""
    build = tmp_path_factory.mktemp("examples")
    package = Path(command("--cmake-dir"))
    output_of(
        "cmake",
        *("-S", ROOT / "examples", "-B", build),
        f"-Dfoveal_DIR={package}",
        f"-DCMAKE_RUNTIME_OUTPUT_DIRECTORY=$<1:{build.as_posix()}>",  # whatever the configuration
    )
    output_of("cmake", "--build", build, "--target", "generate_c", "paged_decode_c")
    path = f"{package.parents[2] / 'bin'}{os.pathsep}{os.environ['PATH']}"  # for Windows' DLLs
    return lambda name, *words: output_of(build / name, *words, env={**os.environ, "PATH": path})


def test_attention_agrees_with_float64():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 70, 64), np.float32)
    weights = np.exp(q.astype(np.float64) @ k.swapaxes(2, 3) / 8)
    wanted = weights / weights.sum(3, keepdims=True) @ v
    np.testing.assert_allclose(foveal.attention(q, k, v), wanted, atol=1e-5)


def test_the_command_answers_a_piped_prompt():
    prompt = "Café question: what is the capital of France?"
    assert "Paris" in command("run", "-n", "30", "--temperature", "0", input=prompt)


def test_errors_arrive_as_exceptions(tmp_path):
    (folder := tmp_path / "é模型").mkdir()
    with pytest.raises(ValueError, match="é模型"):
        foveal.LLM(folder)


def test_it_has_every_header():
    found = {path.name for path in Path(foveal.get_include(), "foveal").iterdir()}
    assert found == {path.name for path in (ROOT / "include/foveal").iterdir()}


def test_no_library_holds_a_path_of_the_checkout():
    libraries = Path(foveal.get_include()).parent.rglob("*.so")
    assert [path for path in libraries if bytes(ROOT) + b"/" in path.read_bytes()] == []


def test_c_attends(examples):
    assert examples("paged_decode_c") == "2.00 5.50"


def test_c_generates_what_python_does(examples):
    wanted = foveal.LLM(MODEL).generate([504], max_tokens=32).token_ids
    printed = examples("generate_c", command("pull", MODEL), "504")
    assert list(map(int, printed.split())) == list(wanted)


def test_the_library_finds_webgpu_beside_it():
    pytest.importorskip("wgpu")
    root = Path(foveal.get_include()).parent
    library = next(path for path in root.glob("*/*foveal_attention.*") if path.suffix != ".lib")
    script = """if True:
        import ctypes, sys
        library = ctypes.CDLL(sys.argv[1])
        library.foveal_last_error.restype = ctypes.c_char_p
        print(library.foveal_synchronize(int(sys.argv[2])), library.foveal_last_error().decode())"""
    said = output_of(sys.executable, "-c", script, library, "2")
    assert said == "0" or "there is no WebGPU adapter" in said
