"""A plugin that gives foveal the module whose CUDA device is tests/cuda/stand_in."""

import importlib.util
import sys
from pathlib import Path

path = next((Path(__file__).parents[2] / "build/cuda/tests/cuda").glob("_native*.so"))
spec = importlib.util.spec_from_file_location("foveal._native", path)
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
