"""Failures, in OpenAI's form."""

import dataclasses
from typing import Any

Json = dict[str, Any]

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


@dataclasses.dataclass
class ApiError(Exception):
    """`param` is the field at fault."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def body(self) -> Json:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def headers(self) -> dict[str, str]:
        special = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return special.get(self.status, {})


def refusal(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, message, param=param)
