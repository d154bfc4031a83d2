"""`foveal info`."""

import json
from typing import Annotated, Any

from typer import Argument

import foveal
from foveal import _native
from foveal._cli import options
from foveal._cli.loading import Loading
from foveal._device import devices
from foveal._speed import step_bytes


def info(
    model: Annotated[str | None, Argument(help=options.MODEL_HELP)] = None,
    as_json: options.AsJson = False,
    *,
    loading: Loading,
) -> None:
    """Name the instruction set, threads and devices in use, and what a model would need."""
    foveal.set_threads(loading.threads)
    facts: dict[str, Any] = {
        "version": foveal.__version__,
        "instruction_set": foveal.instruction_set(),
        "threads": foveal.threads(),
        "devices": devices(),
    }
    if model is not None:
        facts |= _model_facts(loading.dry_run(model), loading.options["ring"])
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        print(f"{name.replace('_', ' ')}: {_readable(name, value)}")


def _model_facts(dry_run: _native.DryRun, ring: int | None) -> dict[str, Any]:
    info, footprint = dry_run.info, dry_run.footprint
    cache = footprint.cache_bytes(info.context)
    return {
        "architecture": info.architecture,
        "parameters": info.parameters,
        "weight_format": info.weight_format,
        "kv_dtype": info.kv_dtype,
        "context": ring or info.context,
        "weight_bytes": footprint.weight_bytes,
        "expert_bytes": footprint.expert_bytes,
        "cache_bytes": cache,
        "memory_bytes": footprint.weight_bytes + footprint.working_bytes + cache,
        "active_bytes_per_token": round(step_bytes(footprint, 0)),
        "active_bytes_per_token_at_context": round(step_bytes(footprint, info.context)),
    }


def _readable(name: str, value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    if "bytes" in name:
        return f"{value / 1e9:.2f} GB" if value >= 1e9 else f"{value / 1e6:.1f} MB"
    return f"{value:,}" if name == "parameters" else str(value)
