"""Python numbers as the native module takes them, with errors that name the argument."""

import operator
import reprlib
from typing import Any


def integer(name: str, value: Any, least: int = -(2**63), most: int = 2**63 - 1) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {reprlib.repr(value)}, but must be an integer") from None
    if whole < least:
        raise ValueError(f"{name} is {whole}, but must be at least {least}")
    if whole > most:
        raise ValueError(f"{name} is {whole}, but must be at most {most}")
    return whole


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    try:
        return float(value.__float__())  # unlike float(), this takes no text
    except (AttributeError, TypeError, ValueError, OverflowError, RuntimeError):
        raise TypeError(f"{name} is {reprlib.repr(value)}, but must be a number") from None


def optional_number(name: str, value: Any) -> float | None:
    return None if value is None else number(name, value)
