"""Errors, in a shape that the clients of OpenAI and of Anthropic both read."""

from pydantic import ValidationError
from starlette.responses import JSONResponse

from foveal._text.messages import Json
from foveal._text.tokenizer import PromptTooLong

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_LONGEST_MESSAGE = 2000


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        cause: str | None = None,
    ) -> None:
        """`cause` is for the log, where the message may quote the request."""
        self.status = status
        self.message = message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
        self.cause = cause or self.message
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: Json = {
            "type": "error",
            "error": {"message": self.message, "type": kind, "param": param, "code": code},
        }

    def response(self, for_ollama: bool) -> JSONResponse:
        body = {"error": self.message} if for_ollama else self.body
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


def refusal_of(error: Exception) -> Refusal:
    """Of what went wrong with a request's contents."""
    if isinstance(error, PromptTooLong):
        # Clients shorten their history when they find Anthropic's words, or OpenAI's.
        message = (
            f"prompt is too long: {error.tokens} tokens > {error.context} maximum."
            f" This model's maximum context length is {error.context} tokens."
        )
        more = " Counting stopped there." if error.characters else ""
        return Refusal(400, message + more, code="context_length_exceeded")
    if isinstance(error, ValidationError):
        # Of the ways in which a union fails, the one that got furthest says most.
        worst = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        path = ".".join(str(step)[:64] for step in worst["loc"] if "[" not in str(step))
        message = worst["msg"].removeprefix("Value error, ")
        return Refusal(400, f"{path}: {message}" if path else message, path or None)
    if isinstance(error, RecursionError):
        return Refusal(400, "the request is nested too deeply")
    # After a colon comes what a template or llguidance says, which may be the prompt's own text.
    return Refusal(400, str(error), cause=str(error).partition(": ")[0])
