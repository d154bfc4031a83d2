"""Threads, forks, signals and exit."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import foveal

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import foveal
x = np.random.default_rng(0).standard_normal((1, 4, 300, 64), np.float32)
huge = np.broadcast_to(x[:, :, :1], (1, 4, 2**40, 64))
def endless(): foveal.attention(x, huge, huge, key_lengths=2**28)
"""


def python(script, *arguments, **environment):
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + script, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    return result.returncode, result.stdout.strip() or result.stderr.strip()


def test_callers_on_several_threads_get_the_same_bits():
    x = np.random.default_rng(0).standard_normal((1, 4, 300, 64), np.float32)
    wanted = foveal.attention(x, x, x)
    foveal.set_threads(16)
    with ThreadPoolExecutor(6) as pool:
        assert all(
            np.array_equal(out, wanted)
            for out in pool.map(lambda _: foveal.attention(x, x, x), range(30))
        )


@pytest.mark.parametrize("threads", ["1", "3"])
def test_ctrl_c_from_a_thread_that_needs_the_gil_stops_a_call(threads):
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
before = foveal.attention(x, x, x)
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    endless()
except KeyboardInterrupt:
    print(np.array_equal(foveal.attention(x, x, x), before))
"""
    assert python(script, FOVEAL_THREADS=threads) == (0, "True")


def test_a_signal_handler_may_call_back_in():
    """In bfloat16, both calls want the AMX registers. Whole groups of rows never reshape them."""
    script = """
import torch
x = torch.from_numpy(x[:, :, :256]).bfloat16()
long = x[:, :, :1].expand(1, 4, 2**18, 64)
before, small, seen = foveal.attention(x, long, long), foveal.attention(x, x, x), []
signal.signal(signal.SIGALRM, lambda *_: seen.append(foveal.attention(x, x, x).equal(small)))
signal.setitimer(signal.ITIMER_REAL, 0.02, 0.2)
after = foveal.attention(x, long, long)
signal.setitimer(signal.ITIMER_REAL, 0)
print(after.equal(before), set(seen))
"""
    assert python(script, FOVEAL_THREADS="1") == (0, "True {True}")


def test_fork_in_the_middle_of_calls(tiny_model):
    script = """
llm = foveal.LLM(sys.argv[1])
def answer(): return foveal.attention(x, x, x).tobytes(), llm.generate([1], max_tokens=9).token_ids
before = answer()
def busy():
    while True: answer()
threading.Thread(target=busy, daemon=True).start()
for _ in range(5):
    time.sleep(0.02)
    if (child := os.fork()) == 0:
        os._exit(answer() != before)
    print(os.waitpid(child, 0)[1], end="", flush=True)
"""
    assert python(script, tiny_model, FOVEAL_THREADS="3") == (0, "00000")


def test_exit_while_a_daemon_thread_is_in_a_call():
    script = """
class Slow:
    def __del__(self, sleep=time.sleep): sleep(0.3)
sys.slow = Slow()
threading.Thread(target=endless, daemon=True).start()
time.sleep(0.2)
"""
    assert python(script) == (0, "")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_threads_follow_affinity():
    script = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(foveal.threads())"
    assert python(script, FOVEAL_THREADS="") == (0, "1")


@pytest.mark.parametrize(("name", "value"), [("FOVEAL_THREADS", "many"), ("FOVEAL_ISA", "mmx")])
def test_bad_environment_is_named(name, value):
    status, text = python("foveal.attention(x, x, x)", **{name: value})
    assert status == 1
    assert name in text.splitlines()[-1]
    assert value in text.splitlines()[-1]


def test_importing_brings_in_no_heavy_library():
    script = "print({'torch', 'tokenizers', 'huggingface_hub', 'jinja2'} & set(sys.modules))"
    assert python(script) == (0, "set()")
