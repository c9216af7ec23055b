"""Errors in the shape of the route's protocol: Anthropic's for messages, and OpenAI's for all others."""

from dataclasses import dataclass
from typing import Any, Self

from fastapi import Response

from plait.protocol.errors import EngineError, RequestError
from plait.server.http import json_response

_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "api_error", 503: "overloaded_error"}


@dataclass(frozen=True)
class Fault:
    status: int
    message: str
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, RequestError):
            too_long = "maximum context length is" in str(error)  # agents look for these words or for the code
            return cls(400, str(error), "context_length_exceeded" if too_long else None)
        if isinstance(error, EngineError):
            return cls(503, str(error))
        return cls(500, "The server failed on this request; its log has the cause.")

    def as_openai(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def as_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> Response:
        return json_response(self.as_anthropic() if path.startswith("/v1/messages") else self.as_openai(), self.status)
