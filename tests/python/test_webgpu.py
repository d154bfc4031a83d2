"""The Python side of WebGPU. The models' own tests run on it with --device=webgpu."""

import json
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices

import command
import foveal
import oracle
from foveal import DeviceArray

pytestmark = pytest.mark.webgpu


def python(script):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("dtype", oracle.BOUNDS)
def test_host_arrays_go_up_and_the_result_comes_back(dtype):
    q = torch.randn(2, 40, 4, 32, dtype=dtype).transpose(1, 2)
    k, v = torch.randn(2, 1, 2, 90, 32, dtype=dtype).expand(2, 2, -1, -1, -1)
    mask, sinks = torch.rand(40, 90) < 0.8, torch.tensor([-torch.inf, 1, 2, 3], dtype=dtype)
    out, lse = foveal.attention(
        q, k, v, causal=True, mask=mask, sinks=sinks, return_lse=True, device="webgpu"
    )
    wanted, wanted_lse = oracle.attention(q, k, v, causal=True, mask=mask, sinks=sinks)
    oracle.assert_close(out, wanted)
    oracle.assert_same_lse(lse, wanted_lse, dtype)


def test_a_dense_cache_stays_on_the_device():
    q, k, v = torch.randn(3, 1, 2, 70, 16)
    cache = DeviceArray.zeros([2, 1, 2, 100, 16])
    for new in (slice(0, 68), slice(68, 69), slice(69, 70)):
        cache[0, ..., new, :], cache[1, ..., new, :] = k[:, :, new], v[:, :, new]
        keys, values = cache[..., : new.stop, :]
        out = foveal.attention(q[:, :, new], keys, values, causal=True, device="webgpu")
        oracle.assert_close(out, oracle.attention(q, k, v, causal=True)[0][:, :, new])


def test_paged_float8_cache_and_the_small_ops():
    q, k, v = torch.randn(1, 4, 32), *torch.randn(2, 20, 2, 32)
    cache = DeviceArray.zeros([3, 2, 16, 2, 32], torch.float8_e4m3fn)
    pages = foveal.PageTable([0, 2], [2, 0], [4], 16)
    foveal.append_kv(DeviceArray(k), DeviceArray(v), cache[:, 0], cache[:, 1], [0, 20], pages)
    plan = foveal.AttentionPlan([0, 1], pages, query_heads=4, kv_heads=2, head_size=32)
    early = torch.arange(20)[None] < 7
    halves = [
        plan.run(DeviceArray(q), cache[:, 0], cache[:, 1], mask=tiled, return_lse=True)
        for tiled in (foveal.classify_mask(DeviceArray(mask)) for mask in (early, ~early))
    ]
    out = foveal.softcap(foveal.merge_states(halves)[0], 2).copy_to(torch.empty(1, 4, 32))
    stored = (x.to(torch.float8_e4m3fn).transpose(0, 1) for x in (k, v))
    wanted = oracle.attention(q.transpose(0, 1), *stored)[0].transpose(0, 1)
    oracle.assert_close(out, 2 * torch.tanh(wanted / 2))
    assert cache.numpy().dtype == ml_dtypes.float8_e4m3fn


@settings(max_examples=60)
@given(basic_indices((3, 5, 7)))
def test_views_read_and_write_as_numpys_do(index):
    host = np.arange(105, dtype=np.float16).reshape(3, 5, 7)
    array = DeviceArray(host)
    assert np.array_equal(array[index], host[index])
    array[index] = host[index] = np.array(-host[index])
    assert np.array_equal(array, host)


def test_mistakes_are_named(tiny_model):
    host = np.ones((1, 1, 2, 4), np.float32)
    array = DeviceArray(host)
    with pytest.raises(ValueError, match="k is on device cpu, but needs to be on webgpu"):
        foveal.attention(array, host, array)
    with pytest.raises(ValueError, match="q is on device webgpu, but device is 'cpu'"):
        foveal.attention(array, array, array, device="cpu")
    with pytest.raises(ValueError, match="out overlaps"):
        foveal.attention(array, array, array, out=array)
    with pytest.raises(TypeError, match="destination has type float32, but needs float16"):
        array[...] = host.astype(np.float16)
    with pytest.raises(IndexError, match="index 2 is outside axis 2"):
        array[0, 0, 2]
    with pytest.raises(TypeError, match="an index is False"):
        array[False] = host[0]
    with pytest.raises(MemoryError, match="larger than"):
        DeviceArray.zeros([1 << 20, 1 << 20])
    with pytest.raises(ValueError, match="kv_dtype is int4, but on a GPU"):
        foveal.LLM(tiny_model, device="webgpu", kv_dtype="int4")


def test_the_commands_name_the_device(tiny_model):
    flags = ("run", tiny_model, "-p", "hello", "-n", 8)
    on_gpu, on_cpu = command.foveal(*flags, "--device", "webgpu"), command.foveal(*flags)
    assert on_gpu.stdout == on_cpu.stdout
    adapter = json.loads(command.foveal("info", "--json").stdout)["devices"][1]
    assert adapter in on_gpu.stderr
    assert "webgpu" not in on_cpu.stderr
    result = command.foveal("bench", tiny_model, "--device", "webgpu", "--prompt", 8, "--json")
    assert [row["share_of_limit"] for row in json.loads(result.stdout)] == [None, None]


@pytest.mark.skipif(sys.platform != "linux", reason="hides the Vulkan drivers")
def test_no_adapter_is_one_line(tiny_model):
    result = command.foveal("run", tiny_model, "--device", "webgpu", VK_ICD_FILENAMES="absent.json")
    command.assert_refused(result, "no WebGPU adapter")


def test_exhausted_memory_is_an_error_and_the_device_goes_on():
    if "in software" not in foveal._device.devices()[1]:
        pytest.skip("a limit on the process exhausts only a software adapter")
    assert python("""
        import foveal, resource
        first = foveal.DeviceArray.zeros([2])
        first.numpy()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (600 << 20), -1))
        held = []
        try:
            while True:
                held.append(foveal.DeviceArray.zeros([50 << 20]))
        except MemoryError as error:
            print(error)
        held.clear()
        print(first.numpy())
    """).splitlines() == ["the WebGPU device is out of memory", "[0. 0.]"]


def test_a_forked_child_is_told_and_an_exit_with_work_queued_is_clean():
    assert "does not survive a fork" in python("""
        import foveal, os
        x = foveal.DeviceArray.zeros([1, 4, 512, 64])
        if os.fork() == 0:
            try:
                x.numpy()
            except RuntimeError as error:
                print(error, flush=True)
            del x
            os._exit(0)
        os.wait()
        foveal.attention(x, x, x)
    """)
