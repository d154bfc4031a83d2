"""llama.cpp and ik_llama.cpp, through their own benchmark programs."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import foveal


def float_caches() -> list[str]:
    """Without a bfloat16 dot, ik_llama.cpp aborts on such a cache."""
    has_dot = foveal.instruction_set().endswith(("bf16", "amx", "i8mm"))
    return ["f16", "bf16"] if has_dot else ["f16"]


@dataclass(frozen=True)
class Test:
    """Reads a prompt; then, if `generate`, only the decoding after it is timed."""

    prompt: int
    generate: int = 0
    batch: int = 1

    def __str__(self) -> str:
        name = f"decode at {self.prompt:,}" if self.generate else f"prefill {self.prompt:,}"
        return name if self.batch == 1 else f"{name}, {self.batch} sequences"


@dataclass(frozen=True)
class LlamaTools:
    programs: Path
    is_ik: bool

    def tokens_per_second(self, model: Path, cache: str, test: Test) -> float:
        shared = ["-m", model, "-t", foveal.threads(), "-ctk", cache, "-ctv", cache]
        if test.batch > 1:
            return self._batched(shared, test)
        flags = [*shared, "-fa", 1, "-r", 1, "-o", "json", *(["-rtr", 1] if self.is_ik else [])]
        if not self.is_ik and test.prompt > 2048:  # it would read the whole prompt twice
            flags.append("--no-warmup")
        if not test.generate:
            flags += ["-p", test.prompt, "-n", 0]
        elif self.is_ik and test.prompt:
            flags += ["-p", 0, "-n", 0, "-gp", f"{test.prompt},{test.generate}"]
        else:
            flags += ["-p", 0, "-n", test.generate, *(["-d", test.prompt] if test.prompt else [])]
        return float(json.loads(self._run("llama-bench", flags).stdout)[0]["avg_ts"])

    def _batched(self, shared: list[object], test: Test) -> float:
        context = test.batch * (test.prompt + 256)
        flags = [*shared, "-c", context, "-fa", "on", *(["-rtr"] if self.is_ik else [])]
        flags += ["-npp", test.prompt, "-ntg", test.generate, "-npl", test.batch]
        result = self._run("llama-batched-bench", flags)
        rows = re.findall(r"^\|[ \d.|]+$", result.stdout + result.stderr, re.MULTILINE)
        return float(rows[-1].split("|")[8])  # S_TG t/s

    def _run(self, program: str, flags: list[object]) -> subprocess.CompletedProcess[str]:
        command = [str(word) for word in (self.programs / program, *flags)]
        return subprocess.run(command, capture_output=True, text=True, check=True)
