#!/bin/sh
# Builds a wheel in isolation, and runs it from a new environment that has no PyTorch.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python -m venv "$work/environment"
"$work/environment/bin/pip" wheel --quiet --no-deps --wheel-dir "$work" "$(dirname "$0")/.."
uv pip install --quiet --python "$work/environment/bin/python" "$work"/foveal-*.whl
cd "$work"
environment/bin/python -c "import importlib.util; assert not importlib.util.find_spec('torch')"
environment/bin/foveal run -p "What is the capital of France?" -n 20 | grep Paris
