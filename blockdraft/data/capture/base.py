"""What vLLM's and SGLang's capture modes have in common."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

import torch
from torch import Tensor

from blockdraft.data.server import Server, is_transient
from blockdraft.data.transport import StatusError
from blockdraft.devices import send
from blockdraft.errors import InputError, first_line
from blockdraft.target.served import ServedTarget
from blockdraft.target.trace import Trace

REPLY_SECONDS = 300
START = " Start it with:\n"
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class ServerFault(OSError):
    """The server gave no features. All ranks raise it together, so they can still save."""


class Prompt(NamedTuple):
    ids: list[int]
    first: int  # the position from which logits are needed


class Captured(NamedTuple):
    states: Tensor  # [tokens, layers, hidden]
    # If the server was asked for them, from the prompt's `first` on. [positions, top] each
    top_ids: Tensor | None = None
    top_log_probabilities: Tensor | None = None


def address_flags(url: str | None) -> list[str]:
    """A server on this machine need not listen to others."""
    parts = urlsplit(url or "")
    flags = ["--port", str(parts.port)] if parts.port else []
    if parts.hostname:
        flags += ["--host", parts.hostname if parts.hostname in LOOPBACK else "0.0.0.0"]
    return flags


def listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))


@dataclass
class Capture(ABC):
    """Layers are numbered as in --target-layer-ids, whatever the engine's own habit."""

    server: Server
    model: str
    target: ServedTarget
    taps: tuple[int, ...]  # the layers that drafts read, in ascending order
    layers: list[int] = field(default_factory=list)  # those of each reply, which `check` finds

    @staticmethod
    @abstractmethod
    def command(target: str, taps: tuple[int, ...], depth: int, url: str | None) -> list[str]:
        """The one that starts such a server, for a target with `depth` layers."""

    @abstractmethod
    def check(self, probe: list[int]) -> Tensor:
        """Refuse another model or other layers, as far as the replies and the target's embedding
        and head can show. Returns the probe's states."""

    @property
    @abstractmethod
    def states_layers(self) -> bool:
        """Whether `layers` is the server's own word, and not only what we asked the user for."""

    @property
    @abstractmethod
    def bytes_per_value(self) -> int:
        """The most that a value of a hidden state takes on its way here."""

    @abstractmethod
    def ask(self, prompt: Prompt) -> Captured:
        """One attempt. Any thread may make it."""

    def fetch(self, prompt: Prompt) -> Captured:
        """With retries."""
        try:
            return self.server.persist(partial(self.ask, prompt))
        except InputError as error:
            reason, _, _ = str(error).partition(START)  # a repeat's check gives the command
            raise ServerFault(reason.rstrip(".")) from error
        except (OSError, ValueError) as error:
            raise self.fault(error) from error

    def fault(self, error: Exception) -> ServerFault:
        if isinstance(error, StatusError) and not is_transient(error):
            return ServerFault(
                f"{self.server.url} refuses a request with status {error.status}: {error.excerpt}"
            )
        return ServerFault(f"{self.server.url} keeps failing: {first_line(error)}")

    def trace(
        self, captured: Captured, prompt: Prompt, positions: Tensor, taps: tuple[int, ...]
    ) -> Trace:
        """On the target's device. Log-probabilities can stand for logits, as a softmax follows."""
        assert captured.top_ids is not None and captured.top_log_probabilities is not None
        rows = positions - prompt.first
        device = self.target.device
        return Trace(
            self.tapped(captured, taps).flatten(1).bfloat16(),
            send(captured.top_ids[rows], device),
            send(captured.top_log_probabilities[rows], device),
        )

    def tapped(self, captured: Captured, taps: tuple[int, ...]) -> Tensor:
        """In the order of `taps`, on the target's device. [tokens, taps, hidden]"""
        columns = torch.tensor([self.layers.index(tap) for tap in taps])
        return send(captured.states[:, columns], self.target.device)

    def check_length(self, tokens: int) -> None:
        self.server.model(self.model, tokens)

    def sound(self, captured: Captured) -> Captured:
        """One value that is not finite would spoil the weights, so such a reply counts as lost."""
        states, ids, values = captured
        if not states.isfinite().all():
            raise ValueError("its hidden states are not finite")
        if values is not None and not values.amax(dim=-1).isfinite().all():
            raise ValueError("its log-probabilities are not finite")
        if ids is not None and not 0 <= ids.min() <= ids.max() < self.target.shape.vocab_size:
            raise self.refusal("has a larger vocabulary than the target")
        return captured

    def start_line(self) -> str:
        name = self.target.identity.name
        return shlex.join(self.command(name, self.taps, self.target.shape.layers, self.server.url))

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{self.server.url} {reason}.{START}{self.start_line()}")
