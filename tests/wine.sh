#!/bin/sh
# wine.sh BUILD: installs a build for Windows, and runs the C examples against it under Wine.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
source=$(cd "$(dirname "$0")/.." && pwd)

cmake --install "$1" --prefix "$work" >/dev/null
cmake -S "$source/examples" -B "$work/build" -G Ninja \
  --toolchain "$source/cmake/toolchains/windows.cmake" \
  -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$work" -DCMAKE_RUNTIME_OUTPUT_DIRECTORY="$work/bin"
cmake --build "$work/build"
run() { program=$1 && shift && wine "$work/bin/$program.exe" "$@" | tr -d '\r'; }
test "$(run paged_decode_c)" = "2.00 5.50"
test "$(run paged_decode_cpp)" = "2.00 5.50"
run generate_cpp absent 1 2>&1 | grep "config.json"

# Real weights, at a path that is not ASCII, give the tokens that they give on Linux.
FOVEAL_ISA=$(wine "$1/tests/foveal_tests.exe" --gtest_filter=None | tr -d '\r' | sed -n 's/^On: //p')
export FOVEAL_ISA  # since Linux's best may be AMX, which Wine lacks
model="$work/é 模型🦉"
ln -s "$(foveal pull HuggingFaceTB/SmolLM2-135M-Instruct)" "$model"
run generate_c "$model" 504 >"$work/tokens"
python - "$model" <<'END' | cmp - "$work/tokens"
import sys, foveal
print(*foveal.LLM(sys.argv[1]).generate([504], max_tokens=32).token_ids, sep="\n")
END
