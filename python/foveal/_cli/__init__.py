"""The `foveal` command."""

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

from foveal._cli import bench, info, passkey, perplexity, ranks, serve, talk
from foveal._cli.loading import Loading
from foveal._cli.replying import Generating, Replying


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer one flag for each argument of the command's groups, such as Loading."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(each.annotation).parameters
        for name, each in own.items()
        if each.annotation in (Loading, Generating, Replying)
    }
    parameters = [each for name, each in own.items() if name not in groups]
    parameters += [each for group in groups.values() for each in group.values()]

    @functools.wraps(command)
    def expanded(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = own[name].annotation(**{flag: flags.pop(flag) for flag in group})
        command(**flags)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded


app = typer.Typer(
    help="Run language models on exact attention at the hardware's limit.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    talk.run,
    talk.chat,
    serve.serve,
    bench.bench,
    perplexity.perplexity,
    passkey.passkey,
):
    app.command()(expand_groups(ranks.shared(command)))
app.command()(expand_groups(info.info))


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its retries would bury our one message
    warnings.formatwarning = lambda message, *_, **__: f"{ranks.speaker()}: warning: {message}\n"
    try:
        app(prog_name="foveal")
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError, FloatingPointError) as error:
        sys.exit(f"{ranks.speaker()}: {str(error) or type(error).__name__}")
