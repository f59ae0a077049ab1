"""Answers from a serving engine, through the OpenAI completions protocol."""

import json
import os
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPException
from threading import Event
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from blockdraft.config import Sampling
from blockdraft.console import note
from blockdraft.data.answers import Report
from blockdraft.data.encoding import Encoder
from blockdraft.data.shards import Sample
from blockdraft.errors import InputError, first_line

KEY_VARIABLE = "BLOCKDRAFT_API_KEY"
PAUSES = (0.5, 1, 2, 4, 8, 16, 32)  # seconds before each retry
ANSWER_SECONDS = 900
GREETING_SECONDS = 30


def sampling_fields(sampling: Sampling) -> dict[str, Any]:
    """All are sent, or the server would take them from the model's generation config."""
    names = "temperature", "top_p", "min_p", "repetition_penalty"
    return {name: getattr(sampling, name) for name in names} | {"top_k": sampling.top_k or -1}


@dataclass(frozen=True)
class Server:
    url: str
    given_up: Event = field(default_factory=Event)

    @classmethod
    def at(cls, url: str) -> "Server":
        try:
            parts = urlsplit(url)
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_usable = False
        if not is_usable or "@" in parts.netloc:
            raise InputError(
                f"--server must be like http://localhost:8000, with any key in {KEY_VARIABLE}."
            )
        return cls(url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1")

    def model(self, asked: str | None, max_length: int) -> str:
        """The name that requests must carry. This also shows that the server is up."""
        try:
            listed = json.loads(self._send(f"{self.url}/models", None, GREETING_SECONDS))["data"]
            limits = {each["id"]: int(each.get("max_model_len") or max_length) for each in listed}
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.url}/models gives no list of models: {first_line(error)}. "
                f"Check --server, and {KEY_VARIABLE} if it needs a key."
            ) from error
        name = next(iter(limits)) if asked is None and len(limits) == 1 else asked
        if name is None or name not in limits:
            raise InputError(
                f"{self.url} serves {[*limits]!s:.300}. Name the target with --server-model."
            )
        if limits[name] < max_length:
            raise InputError(f"{self.url} has a shorter context. Set --max-length {limits[name]}.")
        return name

    def complete(self, body: dict[str, Any]) -> Any:
        """Try again for as long as the fault may pass."""
        path = "chat/completions" if "messages" in body else "completions"
        for pause in (*PAUSES, None):
            try:
                return json.loads(self._send(f"{self.url}/{path}", body, ANSWER_SECONDS))
            except (OSError, HTTPException, ValueError) as error:
                if (
                    isinstance(error, HTTPError)
                    and error.code < 500
                    and error.code not in (408, 429)
                ):
                    reason = " ".join(error.read(300).decode(errors="replace").split())
                    raise InputError(
                        f"{self.url} refuses a request with status {error.code}: {reason}. "
                        "Check that --max-length is within the server's limit."
                    ) from error
                if pause is None or self.given_up.wait(pause):
                    raise OSError(f"{self.url} keeps failing: {first_line(error)}") from error

    def complete_all(
        self, bodies: Iterable[dict[str, Any]], concurrency: int
    ) -> Generator[Any, None, None]:
        """The replies in order. After a failure or a stop, no more requests go out."""
        pool, is_whole = ThreadPoolExecutor(concurrency), False
        try:
            yield from pool.map(self.complete, bodies)
            is_whole = True
        finally:
            if not is_whole:
                self.given_up.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def metrics(self) -> str:
        url = self.url.removesuffix("/v1") + "/metrics"
        return self._send(url, None, GREETING_SECONDS).decode(errors="replace")

    def _send(self, url: str, body: dict[str, Any] | None, seconds: float) -> bytes:
        content = None if body is None else json.dumps(body).encode()
        request = Request(url, content, {"Content-Type": "application/json"})
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urlopen(request, timeout=seconds) as response:
            return response.read()


@dataclass
class ServerAnswerer:
    encoder: Encoder
    server: Server
    model: str
    sampling: Sampling
    concurrency: int
    vocab_size: int
    has_warned: bool = False

    def cost(self, tokens: float) -> tuple[float, float]:
        return 0.0, 0.0  # unknown until the first shard shows it

    def check_room(self, tokens: int) -> None:
        """A server gives no features, so only token ids are stored."""

    def complete(self, samples: list[Sample], report: Report) -> list[Sample]:
        answered = []
        replies = self.server.complete_all(map(self._body, samples), self.concurrency)
        with closing(replies):
            for sample, response in zip(samples, replies, strict=True):
                answered.append(self._answered(sample, response))
                report(len(answered))
        return answered

    def _body(self, sample: Sample) -> dict[str, Any]:
        request = self.encoder.request(sample)
        return {
            "model": self.model,
            "prompt": request.prompt,
            "max_tokens": request.max_new_tokens,
            "seed": request.seed % 2**31,
            **sampling_fields(self.sampling),
            "stop_token_ids": sorted(self.encoder.stop_ids),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "return_token_ids": True,
        }

    def _answered(self, sample: Sample, response: Any) -> Sample:
        try:
            tokens = self._tokens(response["choices"][0])[: self.encoder.room(sample)]
            is_usable = tokens and all(type(t) is int and 0 <= t < self.vocab_size for t in tokens)
        except (LookupError, TypeError, AttributeError):
            is_usable = False
        if not is_usable:
            raise InputError(
                f"{self.server.url} gives no answer in the target's tokens: {response!s:.200}. "
                "Check that it serves --target."
            )
        return self.encoder.answered(sample, tokens)

    def _tokens(self, choice: dict[str, Any]) -> list[int]:
        tokens, stop_ids = choice.get("token_ids"), self.encoder.stop_ids
        if tokens is None:
            if not self.has_warned:
                self.has_warned = True
                note("Warning: the server gives no token ids, so its text is tokenized again.")
            tokens = self.encoder.chat.encode(choice["text"])
        if choice.get("finish_reason") == "stop" and not stop_ids.intersection(tokens[-1:]):
            # vLLM and SGLang each have a key for the end token that their text leaves out.
            named = choice.get("stop_reason"), choice.get("matched_stop")
            ends = *named, self.encoder.chat.tokenizer.eos_token_id, *sorted(stop_ids)
            tokens += [end for end in ends if end in stop_ids][:1]
        return tokens
