"""Answers from a serving engine, through the OpenAI completions protocol."""

import json
import os
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http import HTTPStatus
from threading import Event
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import tenacity
import urllib3

from blockdraft.config import Sampling
from blockdraft.console import note
from blockdraft.data.answers import Cost, Report
from blockdraft.data.encoding import Encoder
from blockdraft.data.shards import Sample
from blockdraft.errors import InputError, first_line

KEY_VARIABLE = "BLOCKDRAFT_API_KEY"
PAUSES = (0.5, 1, 2, 4, 8, 16, 32)  # seconds before each retry
ANSWER_SECONDS = 900
GREETING_SECONDS = 30
# urllib3 only follows redirects, and drops the key at one that leaves the host. Retries are
# tenacity's, since they also cover a garbled reply and must end as soon as the job stops.
REDIRECTS_ONLY = urllib3.Retry(total=None, connect=False, read=False, other=0, redirect=10)


def sampling_fields(sampling: Sampling) -> dict[str, Any]:
    """All are sent, or the server would take them from the model's generation config."""
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "top_k": sampling.top_k or -1,
    }


class StatusError(OSError):
    """A reply whose status is not a success."""

    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        super().__init__(f"HTTP Error {response.status}: {response.reason}")
        self.status = response.status
        self.excerpt = " ".join(response.data[:300].decode(errors="replace").split())


def is_transient(error: BaseException) -> bool:
    if isinstance(error, StatusError):
        is_busy = error.status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return is_busy or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return isinstance(error, OSError | ValueError)  # a lost connection, or broken JSON


def pool_for(url: str) -> urllib3.PoolManager:
    """Connect directly, or through the proxy that the environment names for this URL."""
    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or proxy_bypass(parts.netloc):
        return urllib3.PoolManager()
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers)


def root_cause(error: BaseException) -> BaseException:
    """The socket's own short error, which urllib3 wraps in longer ones."""
    cause = error.__cause__ or error.__context__
    if cause and isinstance(error, urllib3.exceptions.HTTPError):
        return root_cause(cause)
    return error


def send(url: str, body: dict[str, Any] | None, seconds: float) -> bytes:
    """POST the body, or GET if there is none. A failure is an OSError."""
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        headers["Authorization"] = f"Bearer {key}"
    try:
        # A connection for each request: a kept one could be closed just as it is reused.
        with pool_for(url) as pool:
            response = pool.request(
                "GET" if body is None else "POST",
                url,
                body=None if body is None else json.dumps(body).encode(),
                headers=headers,
                timeout=seconds,
                retries=REDIRECTS_ONLY,
                redirect=body is None,  # prompts go only where the user sent them
            )
    except (urllib3.exceptions.HTTPError, ValueError) as error:
        raise OSError(first_line(root_cause(error))) from error
    if response.status >= HTTPStatus.MULTIPLE_CHOICES:
        raise StatusError(response)
    return response.data


def is_server_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_address and "@" not in parts.netloc


@dataclass(frozen=True)
class Server:
    url: str
    given_up: Event = field(default_factory=Event)

    @classmethod
    def at(cls, url: str) -> "Server":
        if not is_server_url(url):
            raise InputError(
                f"--server must be like http://localhost:8000, with any key in {KEY_VARIABLE}."
            )
        root = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        return cls(f"{root}/v1")

    def model(self, asked: str | None, max_length: int) -> str:
        """The name that requests must carry. This also shows that the server is up."""
        try:
            listed = json.loads(send(f"{self.url}/models", None, GREETING_SECONDS))["data"]
            limits = {each["id"]: int(each.get("max_model_len") or max_length) for each in listed}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.url}/models gives no list of models: {first_line(error)}. "
                f"Check --server, and {KEY_VARIABLE} if it needs a key."
            ) from error
        name = asked
        if name is None and len(limits) == 1:
            name = next(iter(limits))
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
        with_retries = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES)),
            stop=tenacity.stop_after_attempt(1 + len(PAUSES)),
            sleep=self._pause,
            reraise=True,
        )
        try:
            return with_retries(
                lambda: json.loads(send(f"{self.url}/{path}", body, ANSWER_SECONDS))
            )
        except (OSError, ValueError) as error:
            if isinstance(error, StatusError) and not is_transient(error):
                raise InputError(
                    f"{self.url} refuses a request with status {error.status}: {error.excerpt}. "
                    "Check that --max-length is within the server's limit."
                ) from error
            raise OSError(f"{self.url} keeps failing: {first_line(error)}") from error

    def complete_all(
        self, bodies: Iterable[dict[str, Any]], concurrency: int
    ) -> Generator[Any, None, None]:
        """The replies in order. After a failure or a stop, no more requests go out."""
        threads = ThreadPoolExecutor(concurrency)
        is_finished = False
        try:
            yield from threads.map(self.complete, bodies)
            is_finished = True
        finally:
            if not is_finished:
                self.given_up.set()
            threads.shutdown(wait=False, cancel_futures=True)

    def metrics(self) -> str:
        """The Prometheus page. Raises OSError if the server gives none."""
        url = self.url.removesuffix("/v1") + "/metrics"
        return send(url, None, GREETING_SECONDS).decode(errors="replace")

    def _pause(self, seconds: float) -> None:
        if self.given_up.wait(seconds):
            raise OSError("the job stopped before the next retry")


@dataclass
class ServerAnswerer:
    encoder: Encoder
    server: Server
    model: str
    sampling: Sampling
    concurrency: int
    vocab_size: int
    has_warned: bool = False
    chunks_ahead: int = 0

    def cost(self, tokens: float) -> Cost:
        return Cost()  # unknown until the first shard shows it

    def check_room(self, tokens: int) -> None:
        """A server gives no features, so only token ids are stored."""

    def close(self) -> None:
        """It holds nothing between chunks."""

    def complete(
        self, samples: list[Sample], report: Report, upcoming: Iterable[Sample] = ()
    ) -> list[Sample]:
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
            tokens = self._tokens(response["choices"][0])
            tokens = tokens[: self.encoder.answer_limit(sample)]
            is_usable = bool(tokens) and all(map(self._is_token, tokens))
        except (LookupError, TypeError, AttributeError):
            is_usable = False
        if not is_usable:
            raise InputError(
                f"{self.server.url} gives no answer in the target's tokens: {response!s:.200}. "
                "Check that it serves --target."
            )
        return self.encoder.answered(sample, tokens)

    def _is_token(self, value: Any) -> bool:
        return type(value) is int and 0 <= value < self.vocab_size

    def _tokens(self, choice: dict[str, Any]) -> list[int]:
        tokens = choice.get("token_ids")
        if tokens is None:
            if not self.has_warned:
                self.has_warned = True
                note("Warning: the server gives no token ids, so its text is tokenized again.")
            tokens = self.encoder.chat.encode(choice["text"])
        has_end_token = bool(tokens) and tokens[-1] in self.encoder.stop_ids
        if choice.get("finish_reason") == "stop" and not has_end_token:
            return tokens + self._omitted_end_token(choice)
        return tokens

    def _omitted_end_token(self, choice: dict[str, Any]) -> list[int]:
        """The token that ended the answer. Empty if the target has no end token."""
        candidates = [
            choice.get("stop_reason"),  # vLLM
            choice.get("matched_stop"),  # SGLang
            self.encoder.chat.tokenizer.eos_token_id,
            *sorted(self.encoder.stop_ids),
        ]
        for token in candidates:
            if token in self.encoder.stop_ids:
                return [token]
        return []
