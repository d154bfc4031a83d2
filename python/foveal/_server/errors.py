"""Errors, in a shape that the clients of OpenAI and of Anthropic both read."""

from typing import Any, TypeAlias

from pydantic import ValidationError
from starlette.responses import JSONResponse

Json: TypeAlias = dict[str, Any]

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "api_error", 503: "api_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: Json = {
            "type": "error",
            "error": {"message": message, "type": kind, "param": param, "code": code},
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def refusal_of(error: ValidationError) -> Refusal:
    """Of the ways in which a union fails, the one that got furthest says most."""
    worst = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
    path = ".".join(str(step) for step in worst["loc"] if "[" not in str(step))
    message = worst["msg"].removeprefix("Value error, ")
    return Refusal(400, f"{path}: {message}" if path else message, path or None)
