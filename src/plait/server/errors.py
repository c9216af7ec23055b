"""Errors in the shape that OpenAI gives them, which the native routes share."""

from typing import Any

from plait.protocol.errors import EngineError, RequestError


def error_body(message: str, status: int, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def describe_error(error: Exception) -> tuple[dict[str, Any], int]:
    """A body and a status."""
    if isinstance(error, RequestError):
        too_long = "maximum context length is" in str(error)  # agents look for these words or for the code
        return error_body(str(error), 400, "context_length_exceeded" if too_long else None), 400
    if isinstance(error, EngineError):
        return error_body(str(error), 503), 503
    return error_body("The server failed on this request; its log has the cause.", 500), 500
