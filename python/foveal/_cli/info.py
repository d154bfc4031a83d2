"""`foveal info`."""

import json

import foveal
from foveal._cli import options
from foveal._runtime import DEVICES


def info(as_json: options.AsJson = False, threads: options.Threads = None) -> None:
    """Name the instruction set, threads and devices in use."""
    foveal.set_threads(threads)
    facts = {
        "version": foveal.__version__,
        "instruction_set": foveal.instruction_set(),
        "threads": foveal.threads(),
        "devices": list(DEVICES),
    }
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        print(f"{name.replace('_', ' ')}: {', '.join(value) if isinstance(value, list) else value}")
