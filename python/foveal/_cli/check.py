"""`foveal check`."""

import platform
import tempfile
import time
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import foveal
from foveal import _native
from foveal._device import checked_device


def check(
    device: Annotated[str, Option(help="cpu, cuda or webgpu.")] = "cpu",
    seconds: Annotated[float, Option(min=0, help="About how long to take.")] = 60,
) -> None:
    """Test and time a device, and print a report to send us. It downloads nothing."""
    from foveal._check import conformance, speeds

    deadline = time.monotonic() + seconds
    device = checked_device(device).replace("auto", "cpu")
    name = _native.device_name(device)
    print(f"foveal {foveal.__version__} on {device} ({name})")
    print(f"Python {platform.python_version()}, {platform.platform()}")
    print(f"CPU: {foveal.instruction_set()} on {foveal.threads()} threads\n")

    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        print(f"{'Check':52}{'Error':>9}{'Bound':>9}")
        for title, bound, measure in conformance.checks(device, Path(folder)):
            print(f"{title:52}", end="", flush=True)  # first, in case a driver ends the process
            try:
                error = measure()
            except (RuntimeError, ValueError, MemoryError, FloatingPointError) as failure:
                failures += 1
                print(f"FAILED: {failure}")
                continue
            failures += not error <= bound
            print(f"{error:9.1e}{bound:9.0e}  {'ok' if error <= bound else 'FAILED'}")
        if failures:
            print(f"\nFailed: {failures}. Nothing was timed.")
            raise Exit(1)
        print("\nAll passed. Sizes grow while there is time.")
        for title, rate in speeds.measure(device, Path(folder), deadline):
            print(f"{title:52}{rate}", flush=True)
