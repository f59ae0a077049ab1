"""Errors in OpenAI's shape, and a log of faults that holds no text of a user's."""

import traceback
from http import HTTPStatus
from typing import Any

from blockdraft.console import note

KINDS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
}


class ApiError(Exception):
    """For the client alone: its message may quote the request, so it is never logged."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str | None = None,
        status: int = HTTPStatus.BAD_REQUEST,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = int(status)

    def body(self) -> dict[str, Any]:
        kind = KINDS.get(self.status, "invalid_request_error")
        if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            kind = "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def server_fault() -> ApiError:
    return ApiError("The server failed. See its log.", status=HTTPStatus.INTERNAL_SERVER_ERROR)


def log_fault(what: str, error: BaseException) -> None:
    """Its type and its stack. A library's message may quote a prompt, so that is left out."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    note(f"{what} failed with {type(error).__name__}, at:\n{stack.rstrip()}")
