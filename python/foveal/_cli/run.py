"""`foveal run`."""

import os
import stat
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from foveal._cli import options, ranks
from foveal._cli.display import describe, note, show
from foveal._cli.loading import Loading
from foveal._cli.replying import Replying, checked_image, user_message
from foveal._files import read_text

DEFAULT_PROMPT = "Explain in a few sentences why the sky is blue."

_STDIN = Path("-")


def run(
    model: options.ModelName = options.DEFAULT_MODEL,
    words: Annotated[
        list[str] | None, Argument(metavar="PROMPT", help="Follows files or piped input.")
    ] = None,
    prompt: Annotated[
        str | None, Option("--prompt", "-p", help="The same, but leaves piped input unread.")
    ] = None,
    files: Annotated[
        list[Path] | None,
        Option("--file", "-f", help="UTF-8 text; - is standard input. Repeatable."),
    ] = None,
    images: Annotated[
        list[Path] | None, Option("--image", help="Goes before the text. Repeatable.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    *,
    replying: Replying,
    loading: Loading,
) -> None:
    """Stream one reply to standard output."""
    settings, system = replying.options(), replying.system
    if words and prompt is not None:
        raise ValueError(f"{words[0]!r} is a second prompt beside -p; put quotes around the whole")
    is_piped = _is_piped()
    sources = files or [_STDIN] * (is_piped and prompt is None)
    text = _joined(sources, " ".join(words) if words else prompt)
    if not text and not (words or files) and prompt is None:
        text = "Describe what you see." if images else DEFAULT_PROMPT
    if not (text if raw else text.strip()) and not images:
        raise ValueError("the prompt is empty")
    if raw and (system is not None or replying.template_arguments or replying.chat_template):
        raise ValueError(
            "--raw uses no chat template, so takes no --system, --template-arg or --chat-template"
        )
    if raw and images:
        raise ValueError("--raw continues text, so takes no --image")
    question = user_message(text, list(map(checked_image, images or [])))
    llm = loading.load(model, replying.template())
    untemplated = not raw and llm.tokenizer is not None and llm.tokenizer.template is None
    if raw or (untemplated and system is None and not images):
        reply = llm.start(text, settings)
    else:
        reply = llm.start([*replying.opening(), question], settings)
    describe(model, llm)
    if is_piped and _STDIN not in sources:
        note("piped input is left unread; -f - reads it")
    if untemplated:
        note("this model has no chat template, so it continues the prompt")
    show(reply, llm.engine)


def _is_piped() -> bool:
    """MPI's launcher gives a pipe that never ends, whatever its own input is."""
    if sys.stdin is None or ranks.launched():
        return False
    mode = os.fstat(sys.stdin.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _joined(files: list[Path], prompt: str | None) -> str:
    texts = [read_text(file).rstrip("\n") for file in files]  # editors add that
    return "\n\n".join(filter(None, [*texts, prompt]))
