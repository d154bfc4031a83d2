"""The `foveal` command."""

import os
import sys

import typer

from foveal._cli import bench, info, passkey, perplexity, ranks, serve, talk
from foveal._cli.options import expand_groups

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
    try:
        app(prog_name="foveal")
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError, FloatingPointError) as error:
        sys.exit(f"{ranks.speaker()}: {str(error) or type(error).__name__}")
