"""How source code is turned into requests: what the target can take, and what the user asked."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RequestStyle:
    raw: bool = False  # the target has no chat template
