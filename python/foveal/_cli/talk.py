"""`foveal run` and `foveal chat`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from foveal._cli import options
from foveal._cli.display import describe, note, show
from foveal._cli.loading import Loading
from foveal._cli.replying import Replying
from foveal._files import read_text

DEFAULT_PROMPT = "Explain in a few sentences why the sky is blue."


def run(
    model: options.ModelName = options.DEFAULT_MODEL,
    prompt: Annotated[
        str | None, Option("--prompt", "-p", help="Follows the file, if any.")
    ] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", help="UTF-8 text; - is standard input.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    *,
    replying: Replying,
    loading: Loading,
) -> None:
    """Stream one reply to standard output."""
    settings, system = replying.options(), replying.system
    text = _prompt_text(prompt, file)
    if not (text if raw else text.strip()):
        raise ValueError("the prompt is empty")
    if raw and (system is not None or replying.template_arguments or replying.chat_template):
        raise ValueError(
            "--raw uses no chat template, so takes no --system, --template-arg or --chat-template"
        )
    llm = replying.load(model, loading)
    untemplated = not raw and llm.tokenizer is not None and llm.tokenizer.template is None
    if raw or (untemplated and system is None):
        reply = llm.start(text, settings)
    else:
        reply = llm.start([*_opening(system), {"role": "user", "content": text}], settings)
    describe(model, llm.info)
    if untemplated:
        note("this model has no chat template, so it continues the prompt")
    show(reply, llm.engine)


def chat(
    model: options.ModelName = options.DEFAULT_MODEL,
    *,
    replying: Replying,
    loading: Loading,
) -> None:
    """Hold a conversation, one line for each turn."""
    settings, system = replying.options(), replying.system
    llm = replying.load(model, loading)
    messages = _opening(system)
    llm.start([*messages, {"role": "user", "content": "?"}], settings).close()  # fail early
    describe(model, llm.info)
    note("Ctrl-C stops a reply, /clear starts over, and /exit or Ctrl-D leaves.")
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing, and lines of any length)

    while (line := _next_line(interactive)) not in (None, "/exit"):
        if line == "/clear":
            messages = _opening(system)
        elif line:
            turn = {"role": "user", "content": line}
            try:
                reply = llm.start([*messages, turn], settings)
                with contextlib.suppress(*[KeyboardInterrupt] if interactive else []):
                    show(reply, llm.engine)
            except ValueError as error:
                if not interactive:
                    raise
                note(f"{error}; the conversation is as it was, and /clear starts over")
            else:
                reply.close()
                messages += [turn, {"role": "assistant", "content": reply.text()}]


def _next_line(interactive: bool) -> str | None:
    try:
        return input("> " if interactive else "").strip()
    except EOFError:
        return None


def _opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _prompt_text(prompt: str | None, file: Path | None) -> str:
    if file is None:
        return DEFAULT_PROMPT if prompt is None else prompt
    text = read_text(file).rstrip("\n")  # editors add that
    return f"{text}\n\n{prompt}" if prompt else text
