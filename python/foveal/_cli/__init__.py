"""The `foveal` command."""

import functools
import inspect
import io
import os
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

import foveal
from foveal._cli import (
    bench,
    chat,
    check,
    downloads,
    embed,
    info,
    passkey,
    perplexity,
    ranks,
    run,
    serve,
)
from foveal._cli.loading import Loading
from foveal._cli.replying import Generating, Replying
from foveal._package import cmake_dir

_MODEL_FLAG = inspect.Parameter(
    "named_model",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[str | None, typer.Option("--model", "-m", help="In place of MODEL.")],
)


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer one flag for each argument of the command's groups, such as Loading."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(each.annotation).parameters
        for name, each in own.items()
        if each.annotation in (Loading, Generating, Replying)
    }
    parameters = [each for name, each in own.items() if name not in groups]
    parameters += [each for group in groups.values() for each in group.values()] + [_MODEL_FLAG]

    @functools.wraps(command)
    def expanded(named_model: str | None, **flags: Any) -> None:
        if named_model is not None:
            _name_model(named_model, flags, own["model"].default)
        for name, group in groups.items():
            flags[name] = own[name].annotation(**{flag: flags.pop(flag) for flag in group})
        command(**flags)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded


def _name_model(name: str, flags: dict[str, Any], default: str | None) -> None:
    """With -m, what stands in the place of the model is the next argument, if there is one."""
    first, flags["model"] = flags["model"], name
    if first == default:
        return
    rest = next((key for key in ("words", "others") if key in flags), None)
    if rest is None:
        raise ValueError(f"both {first} and, with -m, {name} are given as the model")
    flags[rest] = [first, *(flags[rest] or [])]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"foveal {foveal.__version__}")
        raise typer.Exit


def _print_cmake_dir(is_asked: bool) -> None:
    if is_asked:
        print(cmake_dir())
        raise typer.Exit


def _first_flags(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
    cmake: Annotated[
        bool,
        typer.Option("--cmake-dir", help="Print foveal_DIR, for CMake.", callback=_print_cmake_dir),
    ] = False,
) -> None:
    pass


app = typer.Typer(
    callback=_first_flags,
    help="Run language models on exact attention at the hardware's limit.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    chat.chat,
    serve.serve,
    bench.bench,
    perplexity.perplexity,
    passkey.passkey,
):
    app.command()(expand_groups(ranks.shared(command)))
for alone in (embed.embed, info.info):
    app.command()(expand_groups(alone))
for plain in (check.check, downloads.models, downloads.pull, downloads.rm):
    app.command()(plain)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # pipes on Windows have the ANSI code page
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its retries would bury our one message
    warnings.formatwarning = lambda message, *_, **__: f"{ranks.speaker()}: warning: {message}\n"
    try:
        app(prog_name="foveal", windows_expand_args=False)  # a prompt may hold * or %PATH%
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError, FloatingPointError) as error:
        sys.exit(f"{ranks.speaker()}: {str(error) or type(error).__name__}")
