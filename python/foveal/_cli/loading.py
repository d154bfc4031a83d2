"""The flags that load a model."""

import warnings
from inspect import Parameter, Signature
from typing import Annotated, Any, get_args

from typer import Option

import foveal
from foveal import _native
from foveal._cli.display import progress
from foveal._engine import engine_options
from foveal._hub import Location, find_model
from foveal._llm import ENGINE_OPTIONS
from foveal._model import Model

_Threads = Annotated[int | None, Option(help="Default: the physical performance cores.")]


def _flag(option: Parameter) -> Parameter:
    kind, meaning = get_args(option.annotation)
    if kind == Location | None:
        kind = str | None
    flag = Option(f"--{option.name.replace('_', '-')}", help=meaning)
    return option.replace(annotation=Annotated[kind, flag])


class Loading:
    """The options of LLM, and the threads."""

    __signature__ = Signature(
        [
            *map(_flag, ENGINE_OPTIONS),
            Parameter("threads", Parameter.KEYWORD_ONLY, default=None, annotation=_Threads),
        ]
    )

    def __init__(self, threads: int | None = None, **options: Any) -> None:
        self.threads = threads
        self.options = options

    def load(self, name: str) -> Model:
        options = self._checked()
        path = find_model(name)  # which has a progress bar of its own
        with progress("loading") as update:
            return Model(path, options, update)

    def follow(self, name: str, cluster: _native.Cluster) -> None:
        """As a rank other than the first, until that one is done."""
        options = self._checked()
        cluster.follow(find_model(name), options)

    def dry_run(self, name: str) -> _native.DryRun:
        options = self._checked()
        dry_run = _native.DryRun(find_model(name), options)
        if dry_run.info.warning:
            warnings.warn(dry_run.info.warning, stacklevel=1)
        return dry_run

    def _checked(self) -> _native.EngineOptions:
        foveal.set_threads(self.threads)
        return engine_options(self.options)
