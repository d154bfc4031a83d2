"""`foveal passkey`: can a model find a number that is hidden in a long text?"""

import json
import random
from typing import Annotated

from typer import Option

from foveal._cli import options
from foveal._cli.display import describe
from foveal._cli.loading import Loading
from foveal._generation import GenerationOptions
from foveal._model import Model

_OPENING = "A pass key is hidden in the text below. Find it and remember it.\n\n"
_FILLER = "The river runs to the sea. The wind moves the trees. The road goes over the hill. "
_SECRET = "The pass key is {0}. Remember it: {0} is the pass key. "
_QUESTION = "\n\nWhat is the pass key? The pass key is"
_REPLY_TOKENS = 12
_GREEDY = GenerationOptions(max_tokens=_REPLY_TOKENS, temperature=0, repetition_penalty=1)


def _prompt(llm: Model, tokens: int, percent: int, key: int) -> str:
    """Of about that many tokens with its reply, and never more."""

    def text(fillers: int) -> str:
        before = round(fillers * percent / 100)
        middle = _FILLER * before + _SECRET.format(key) + _FILLER * (fillers - before)
        return _OPENING + middle.rstrip() + _QUESTION

    encode = llm.require_tokenizer("text").encode
    least = len(encode(text(0))) + _REPLY_TOKENS
    if tokens < least:
        raise ValueError(f"--tokens is {tokens}, but the test needs at least {least}")
    each = len(encode(text(3))) - len(encode(text(2)))
    return text(max((tokens - least) // each - 1, 0))


def passkey(
    model: options.ModelName = options.DEFAULT_MODEL,
    tokens: Annotated[
        str | None, Option(help="Lengths of the text. Default: 2048, or the context if less.")
    ] = None,
    position: Annotated[str, Option(help="Where the key is, in percent of the text.")] = "10,50,90",
    seed: Annotated[int, Option(help="Chooses the keys.")] = 0,
    as_json: options.AsJson = False,
    *,
    loading: Loading,
) -> None:
    """Hide a number in a long text, and ask for it. Lists take commas: --tokens 2048,8192."""
    positions = options.numbers("--position", position, 0, 100)
    llm = loading.load(model)
    lengths = options.numbers("--tokens", tokens or str(min(2048, llm.context)), 1, llm.context)
    describe(model, llm)
    keys = random.Random(seed)
    rows = []
    for length in lengths:
        for percent in positions:
            key = keys.randrange(10_000, 100_000)
            prompt = _prompt(llm, length, percent, key)
            reply = llm.start(prompt, _GREEDY).complete()
            found = str(key) in reply.text
            rows.append(
                {
                    "tokens": reply.prompt_tokens,
                    "position": percent,
                    "key": key,
                    "reply": reply.text,
                    "found": found,
                }
            )
            if not as_json:
                verdict = "found" if found else f"missed: {reply.text!r}"
                print(f"{reply.prompt_tokens} tokens, {key} at {percent}%: {verdict}", flush=True)
    if as_json:
        print(json.dumps(rows, indent=2))
