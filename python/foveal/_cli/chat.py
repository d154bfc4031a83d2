"""`foveal chat`."""

import contextlib
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import typer

from foveal._cli import options
from foveal._cli.display import describe, note, show
from foveal._cli.loading import Loading
from foveal._cli.replying import Replying, checked_image, user_message
from foveal._files import read_lines

_HELP = """\
/clear        starts over
/image FILE   adds an image to the next message
/help         shows this
/bye, /exit   leave, as does Ctrl-D
Ctrl-C        stops a reply, or drops what is typed
Alt-Enter     begins another line, as does Enter between \"\"\" and \"\"\"
Up, Ctrl-R    recall earlier input"""
_QUOTES = '"""'


def chat(
    model: options.ModelName = options.DEFAULT_MODEL,
    *,
    replying: Replying,
    loading: Loading,
) -> None:
    """Hold a conversation. Piped input has one line for each turn."""
    settings = replying.options()
    llm = loading.load(model, replying.template())
    messages = replying.opening()
    llm.prepare([*messages, {"role": "user", "content": "?"}], settings)  # fail early
    describe(model, llm)
    note("Ctrl-C stops a reply, /help lists the commands, and Ctrl-D leaves.")
    interactive = sys.stdin.isatty()
    images: list[bytes] = []

    for text in map(str.strip, _typed() if interactive else read_lines(Path("-"))):
        if text in ("/bye", "/exit"):
            return
        if text == "/clear":
            messages, images = replying.opening(), []
        elif text.partition(" ")[0] == "/image":
            try:
                llm.check_sight()
                images.append(checked_image(_typed_path(text.removeprefix("/image").strip())))
            except (OSError, ValueError) as error:
                if not interactive:
                    raise
                note(str(error))
        elif text in ("/help", "/?"):
            note(_HELP)
        elif interactive and re.fullmatch("/[a-z]+", text):
            note(f"{text} is no command; /help lists them")
        elif text:
            turn, images = user_message(_unquoted(text) if interactive else text, images), []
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


def _typed() -> Iterator[str]:
    from prompt_toolkit import PromptSession  # the other commands start sooner without
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.lstrip().startswith(_QUOTES) and buffer.text.count(_QUOTES) == 1:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    path = _history_file()
    session: PromptSession[str] = PromptSession(
        "> ",
        history=None if path is None else FileHistory(path),
        key_bindings=keys,
        output=create_output(always_prefer_tty=True),
    )
    with contextlib.suppress(EOFError):
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                yield session.prompt()


def _history_file() -> Path | None:
    path = Path(typer.get_app_dir("foveal"), "history")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError as error:
        note(f"input is not kept after this chat: {error}")
        return None
    return path


def _typed_path(text: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if not text:
        raise ValueError("/image needs the name of a file")
    if sys.platform == "win32":  # where a backslash escapes nothing
        return Path(text.strip('"'))
    words = []
    with contextlib.suppress(ValueError):
        words = shlex.split(text)
    return Path(words[0] if len(words) == 1 and not Path(text).expanduser().exists() else text)


def _unquoted(text: str) -> str:
    is_quoted = text.startswith(_QUOTES) and text.endswith(_QUOTES) and text.count(_QUOTES) == 2
    return text[3:-3].strip("\n") if is_quoted else text
