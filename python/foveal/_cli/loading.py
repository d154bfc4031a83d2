"""The flags that load a model."""

import functools
import warnings
from inspect import Parameter, Signature
from typing import Annotated, Any, get_args

from typer import Option

import foveal
from foveal import _native
from foveal._cli.options import Threads, size
from foveal._encoder import Encoder
from foveal._engine import engine_options
from foveal._hub import Location, find_model
from foveal._llm import ENGINE_OPTIONS
from foveal._model import Model
from foveal._progress import progress

_SPELLINGS = {  # llama.cpp's
    "context": ("-c", "--ctx-size"),
    "lock": ("--mlock",),
    "gpu_layers": ("-ngl", "--n-gpu-layers"),
    "cpu_experts": ("--n-cpu-moe",),
}


def _flag(option: Parameter) -> Parameter:
    kind, meaning = get_args(option.annotation)
    if kind == Location | None:
        kind = str | None
    names = f"--{option.name.replace('_', '-')}", *_SPELLINGS.get(option.name, ())
    flag = Option(*names, help=meaning)
    if kind == int | None:
        flag = Option(*names, help=meaning, parser=size, metavar="SIZE")
    return option.replace(annotation=Annotated[kind, flag])


class Loading:
    """The options of LLM, and the threads."""

    __signature__ = Signature(
        [
            *map(_flag, ENGINE_OPTIONS),
            Parameter("threads", Parameter.KEYWORD_ONLY, default=None, annotation=Threads),
        ]
    )

    def __init__(self, threads: int | None = None, **options: Any) -> None:
        self.threads = threads
        self.options = options

    def load(self, name: Location, template: str | None = None) -> Model:
        """`template` takes the place of the model's chat template."""
        options = self._checked
        path = find_model(name)  # which has a progress bar of its own
        with progress("loading") as update:
            model = Model(path, options, update)
        if template is not None:
            model.require_tokenizer("chat template").use_template(template)
        return model

    def load_encoder(self, name: Location, reranks: bool) -> Encoder:
        """Of the options, only the device and the threads hold for it."""
        foveal.set_threads(self.threads)
        return Encoder(
            name, reranks=reranks, device=self.options["device"], quantize=None, exact=False
        )

    def follow(self, name: str, cluster: _native.Cluster) -> None:
        """As a rank other than the first, until that one is done."""
        options = self._checked
        cluster.follow(find_model(name), options)

    def dry_run(self, name: Location) -> _native.DryRun:
        options = self._checked
        dry_run = _native.DryRun(find_model(name), options)
        if dry_run.info.warning:
            warnings.warn(dry_run.info.warning, stacklevel=1)
        return dry_run

    @functools.cached_property
    def _checked(self) -> _native.EngineOptions:
        """Once, since it may download a draft model or an adapter."""
        foveal.set_threads(self.threads)
        return engine_options(self.options)
