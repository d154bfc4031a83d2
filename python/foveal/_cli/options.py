"""Flags that several commands share."""

from typing import Annotated

from typer import Argument, Option

import foveal

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_MODEL_DEFAULT = "Default: the model's."

Model = Annotated[str, Argument(help="A hub name or a folder.")]
Device = Annotated[str, Option(help="auto or cpu.")]
KvDtype = Annotated[str | None, Option(help="float32, float16 or bfloat16. Default: the weights'.")]
Context = Annotated[int | None, Option(help="Tokens. Default: the model's, or what fits.")]
CacheBytes = Annotated[int | None, Option(help="Default: most of the free memory.")]
Threads = Annotated[int | None, Option(help="Default: the physical performance cores.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

System = Annotated[str | None, Option(help="The system prompt.")]
TemplateArguments = Annotated[
    list[str] | None,
    Option("--template-arg", metavar="NAME=VALUE", help="Such as enable_thinking=false."),
]
MaxTokens = Annotated[
    int | None, Option("--max-tokens", "-n", help="Default: until the reply ends.")
]
Temperature = Annotated[float | None, Option(help=f"0 is greedy. {_MODEL_DEFAULT}")]
TopK = Annotated[int | None, Option(help=f"0 keeps all. {_MODEL_DEFAULT}")]
Setting = Annotated[float | None, Option(help=_MODEL_DEFAULT)]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="Ends the reply before this text. Repeatable.")]


def load(
    model: str,
    device: str,
    kv_dtype: str | None,
    context: int | None,
    cache_bytes: int | None,
    threads: int | None,
) -> foveal.LLM:
    foveal.set_threads(threads)
    return foveal.LLM(
        model, device=device, kv_dtype=kv_dtype, context=context, cache_bytes=cache_bytes
    )
