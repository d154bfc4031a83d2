"""torch.compile cannot trace into the native module, so it has to step around our calls."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """Ends the graph before the call, and begins another after it. PyTorch is never imported."""
    hidden: Callable[P, T] | None = None

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        nonlocal hidden
        if hidden is None:
            if "torch._dynamo" not in sys.modules:
                return function(*arguments, **options)
            hidden = sys.modules["torch"].compiler.disable(function)
        return hidden(*arguments, **options)

    return call
