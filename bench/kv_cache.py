"""Decode with a long KV cache of each type, in turns: python -m bench.kv_cache MODEL"""

import argparse
import statistics

import foveal
from bench.report import machine, markdown
from foveal._speed import SpeedTest

TOKENS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--depth", type=int, default=16384)
    parser.add_argument("--kv-dtypes", nargs="+", default=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    decoders = []
    for dtype in flags.kv_dtypes:
        llm = foveal.LLM(flags.model, quantize=flags.quantize, kv_dtype=dtype, draft=None)
        decoders.append(SpeedTest(llm._model)._decoder(TOKENS, flags.depth, 1))
    rounds = [[decode()[0] for decode in decoders] for _ in range(flags.rounds)]
    speeds = [TOKENS / statistics.median(times) for times in zip(*rounds, strict=True)]
    lines = [["KV cache", "Tokens/s", "Over the first"]] + [
        [dtype, f"{speed:.1f}", f"{speed / speeds[0]:.2f}\N{MULTIPLICATION SIGN}"]
        for dtype, speed in zip(flags.kv_dtypes, speeds, strict=True)
    ]
    print(f"Decode at {flags.depth} on {machine()}\n\n{markdown(lines)}")


if __name__ == "__main__":
    main()
