"""`foveal info`."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument

import foveal
from foveal import _native
from foveal._cli import options
from foveal._cli.display import readable_bytes
from foveal._cli.loading import Loading
from foveal._device import devices
from foveal._hub import find_model
from foveal._model import quantization_of
from foveal._speed import step_bytes


def info(
    model: Annotated[str | None, Argument(help=options.MODEL_HELP)] = None,
    as_json: options.AsJson = False,
    *,
    loading: Loading,
) -> None:
    """Name the instruction set, threads and devices, what a model would need, and where."""
    foveal.set_threads(loading.threads)
    with _without_stderr():  # drivers complain there of what they lack
        found = devices()
    facts: dict[str, Any] = {
        "version": foveal.__version__,
        "instruction_set": foveal.instruction_set(),
        "threads": foveal.threads(),
        "devices": found,
    }
    if model is not None:
        facts |= _model_facts(model, loading)
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        print(f"{name.replace('_', ' ')}: {_readable(name, value)}")


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    with open(os.dup(2), "wb") as own, open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(own.fileno(), 2)


def _model_facts(model: str, loading: Loading) -> dict[str, Any]:
    dry_run = loading.dry_run(model)
    info, footprint = dry_run.info, dry_run.footprint
    cache = footprint.cache_bytes(info.context)
    return {
        "architecture": info.architecture,
        "parameters": info.parameters,
        "weight_format": info.weight_format,
        "quantization": quantization_of(find_model(model), info),
        "kv_dtype": info.kv_dtype,
        "context": loading.options["ring"] or info.context,
        "weight_bytes": footprint.weight_bytes,
        "expert_bytes": footprint.expert_bytes,
        "cache_bytes": cache,
        "memory_bytes": footprint.weight_bytes + footprint.working_bytes + cache,
        "active_bytes_per_token": round(step_bytes(footprint, 0)),
        "active_bytes_per_token_at_context": round(step_bytes(footprint, info.context)),
    } | (_placement(dry_run) if loading.options["device"] in ("cuda", "webgpu") else {})


def _placement(dry_run: _native.DryRun) -> dict[str, int]:
    info, own = dry_run.info, dry_run.footprint.on_device()
    return {
        "layers": info.layers,
        "gpu_layers": info.gpu_layers,
        "cpu_experts": info.cpu_experts,
        "gpu_weight_bytes": own.weight_bytes if info.gpu_layers else 0,
        "gpu_cache_bytes": own.cache_bytes(info.context) if info.gpu_layers else 0,
    }


def _readable(name: str, value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    if "bytes" in name:
        return readable_bytes(value)
    return f"{value:,}" if name == "parameters" else str(value)
