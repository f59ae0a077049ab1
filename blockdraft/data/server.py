"""Answers from a serving engine, through the OpenAI completions protocol.

A fault that may pass is retried. One that stays with a single prompt leaves it `Unanswered`, and
one of the whole server stops the job.
"""

import json
import multiprocessing
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from http import HTTPStatus
from multiprocessing.pool import IMapIterator, ThreadPool
from threading import Condition, Event, Lock
from typing import Any, TypeVar

import tenacity

from blockdraft.config import Sampling
from blockdraft.console import duration, note
from blockdraft.data.answers import Cost, Report
from blockdraft.data.encoding import Encoder
from blockdraft.data.shards import Sample
from blockdraft.data.transport import KEY_VARIABLE, StatusError, is_server_url, send
from blockdraft.data.unanswered import Unanswered
from blockdraft.errors import InputError, first_line

PAUSES = (0.5, 1, 2, 4, 8, 16, 32)  # seconds before each retry
LONGEST_RETRY_AFTER = 600  # seconds; if a server asks for more, the job stops
ANSWER_SECONDS = 900
GREETING_SECONDS = 30
NOTE_SECONDS = 20  # between warnings of one fault, which many requests meet at once
WAITING_SECONDS = 60
CLOSING_SECONDS = 30
SGLANG_MARGIN = 6  # tokens; it takes no prompt that comes closer to its context length
BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
WRONG_ADDRESS_OR_KEY = (
    HTTPStatus.UNAUTHORIZED,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.METHOD_NOT_ALLOWED,
    HTTPStatus.PROXY_AUTHENTICATION_REQUIRED,
)
CHECK_LOG = "See the server's log."

Reply = TypeVar("Reply")


class Aborted(OSError):
    """The server broke off an answer. SGLang says so under status 200, with the tokens so far."""


MOST_ATTEMPTS: dict[type, int] = {TimeoutError: 2, Aborted: 3}  # as these cost the server most


def sampling_fields(sampling: Sampling) -> dict[str, Any]:
    """All are sent, or the server would take them from the model's generation config."""
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "top_k": sampling.top_k or -1,
    }


def first_choice(reply: Any) -> dict[str, Any]:
    """Empty if there is none."""
    match reply:
        case {"choices": [dict(choice), *_]}:
            return choice
    return {}


def is_transient(error: BaseException) -> bool:
    if isinstance(error, StatusError):
        is_busy = error.status in (HTTPStatus.REQUEST_TIMEOUT, *BUSY)
        return is_busy or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    # A lost connection, or broken JSON.
    return isinstance(error, OSError | ValueError) and not isinstance(error, InputError)


def retry_after(error: BaseException | None) -> float:
    return error.retry_after if isinstance(error, StatusError) else 0


def fault_of(attempt: tenacity.RetryCallState) -> BaseException:
    assert attempt.outcome is not None
    fault = attempt.outcome.exception()
    assert fault is not None
    return fault


def pause_after(attempt: tenacity.RetryCallState) -> float:
    own = PAUSES[min(attempt.attempt_number, len(PAUSES)) - 1]
    return max(own, retry_after(fault_of(attempt)))


def smallest_request(body: dict[str, Any]) -> dict[str, Any]:
    """One that a working server answers at once."""
    if "messages" in body:
        return body | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    return body | {"prompt": body["prompt"][:1], "max_tokens": 1}


@dataclass
class UnderWay:
    """A count of requests that can be waited for."""

    count: int = 0
    changed: Condition = field(default_factory=Condition)

    @contextmanager
    def one(self) -> Iterator[None]:
        with self.changed:
            self.count += 1
        try:
            yield
        finally:
            with self.changed:
                self.count -= 1
                self.changed.notify_all()

    def end_within(self, seconds: float) -> bool:
        with self.changed:
            return self.changed.wait_for(lambda: self.count == 0, seconds)


@dataclass(frozen=True)
class Server:
    url: str
    given_up: Event = field(default_factory=Event)
    warned: dict[str, float] = field(default_factory=dict)  # when each fault was last told
    lock: Lock = field(default_factory=Lock)
    under_way: UnderWay = field(default_factory=UnderWay)
    after_answer: Callable[[dict[str, Any], Any], None] | None = None  # hears a body and its reply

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
        models, limits = self._models(max_length)
        name = asked
        if name is None and len(limits) == 1:
            name = next(iter(limits))
        if name is None or name not in limits:
            raise InputError(
                f"{self.url} serves {[*limits]!s:.300}. Name the target with --server-model."
            )
        if limits[name] < max_length:
            margin = SGLANG_MARGIN if models[name].get("owned_by") == "sglang" else 0
            raise InputError(
                f"{self.url} has a shorter context. Set --max-length {limits[name] - margin}."
            )
        return name

    def engine(self, model: str) -> str:
        """vLLM and SGLang each call themselves a model's owner."""
        models, _ = self._models(0)
        return str(models.get(model, {}).get("owned_by"))

    def complete(self, body: dict[str, Any]) -> Any:
        """The reply, or `Unanswered`."""
        try:
            return self.persist(partial(self._ask, body, ANSWER_SECONDS))
        except InputError:
            raise
        except (OSError, ValueError) as error:
            if isinstance(error, StatusError) and not is_transient(error):
                return self._refused(error)
            return self._failed(body, error)

    def persist(self, ask: Callable[[], Reply]) -> Reply:
        """Try again for as long as the fault may pass."""
        faults: Counter[type] = Counter()

        def is_last(attempt: tenacity.RetryCallState) -> bool:
            kind = type(fault_of(attempt))
            faults[kind] += 1
            return (
                attempt.attempt_number > len(PAUSES)
                or faults[kind] == MOST_ATTEMPTS.get(kind)
                or retry_after(fault_of(attempt)) > LONGEST_RETRY_AFTER
            )

        with_retries = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            wait=pause_after,
            stop=is_last,
            before_sleep=self._warn,
            sleep=self._pause,
            reraise=True,
        )
        with self.under_way.one():
            return with_retries(ask)

    def complete_all(
        self, bodies: Iterable[dict[str, Any]], concurrency: int
    ) -> Generator[Any, None, None]:
        """What `complete` gives, in order. After a failure or a stop, no more requests go out."""
        bodies = list(bodies)
        # Its threads are daemons. The interpreter would wait for an executor's, through any stall.
        with ThreadPool(max(1, min(concurrency, len(bodies)))) as threads:
            replies = threads.imap(self.complete, bodies)
            is_finished = False
            try:
                for _ in bodies:
                    yield self._next(replies)
                is_finished = True
            finally:
                if not is_finished:
                    self.given_up.set()

    def metrics(self) -> str:
        """The Prometheus page. Raises OSError if the server gives none."""
        return self.send("metrics", None, GREETING_SECONDS).decode(errors="replace")

    def send(self, route: str, body: dict[str, Any] | None, seconds: float) -> bytes:
        """One attempt, at a route from the server's root."""
        return send(f"{self.url.removesuffix('v1')}{route}", body, seconds)

    def close(self) -> None:
        """Retry no more, but let the requests under way end: a reply may name a file to delete."""
        self.given_up.set()
        if self.after_answer is None or self.under_way.end_within(1):
            return
        note(f"Waiting up to {CLOSING_SECONDS} s for the last replies, to delete their files.")
        if not self.under_way.end_within(CLOSING_SECONDS):
            note("Warning: the server may leave files for the requests that it has not answered.")

    def _models(self, unstated_limit: int) -> tuple[dict[str, Any], dict[str, int]]:
        """Each one's entry, and its context length."""
        try:
            listed = json.loads(send(f"{self.url}/models", None, GREETING_SECONDS))["data"]
            limits = {
                each["id"]: int(each.get("max_model_len") or unstated_limit) for each in listed
            }
            return {each["id"]: each for each in listed}, limits
        except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
            raise InputError(
                f"{self.url}/models gives no list of models: {first_line(error)}. "
                f"Check --server, and {KEY_VARIABLE} if it needs a key."
            ) from error

    def _ask(self, body: dict[str, Any], seconds: float) -> Any:
        path = "chat/completions" if "messages" in body else "completions"
        reply = json.loads(send(f"{self.url}/{path}", body, seconds))
        if self.after_answer is not None:
            self.after_answer(body, reply)
        if (reason := first_choice(reply).get("finish_reason")) in ("abort", "error"):
            raise Aborted(f"its answer ends with finish_reason {reason}")
        return reply

    def _next(self, replies: "IMapIterator[Any]") -> Any:
        begun = time.monotonic()
        while True:
            with suppress(multiprocessing.TimeoutError):
                return replies.next(WAITING_SECONDS)
            note(f"Waiting for an answer from {self.url}: {duration(time.monotonic() - begun)}.")

    def _refused(self, error: StatusError) -> Unanswered:
        if error.status < HTTPStatus.BAD_REQUEST or error.status in WRONG_ADDRESS_OR_KEY:
            raise InputError(
                f"{self.url} refuses a request with status {error.status}: {error.excerpt}. "
                f"Check --server, and {KEY_VARIABLE} if it needs a key."
            ) from error
        return Unanswered(
            f"the server refuses it with status {error.status}",
            error.excerpt,
            "Check that --max-length is within the server's limit.",
        )

    def _failed(self, body: dict[str, Any], error: Exception) -> Unanswered:
        """The retries are spent. The prompt is to blame only if the server answers another."""
        fault = first_line(error)
        if retry_after(error) > LONGEST_RETRY_AFTER:
            fault += f", and it asks to wait {retry_after(error) / 60:.0f} minutes"
        is_busy = isinstance(error, StatusError) and error.status in BUSY
        if not is_busy and not self.given_up.is_set():
            with suppress(OSError, ValueError):
                self._ask(smallest_request(body), GREETING_SECONDS)
                fix = "Lower --batch-size." if isinstance(error, TimeoutError) else CHECK_LOG
                return Unanswered("the server keeps failing on it", fault, fix)
        raise OSError(f"{self.url} keeps failing: {fault}") from error

    def _warn(self, attempt: tenacity.RetryCallState) -> None:
        fault = first_line(fault_of(attempt))
        now = time.monotonic()
        with self.lock:
            is_due = fault not in self.warned or now - self.warned[fault] >= NOTE_SECONDS
            if is_due and not self.given_up.is_set():
                self.warned[fault] = now
                note(f"Warning: {self.url}: {fault}. Retrying in {attempt.upcoming_sleep:.3g} s.")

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
    ) -> list[Sample | Unanswered]:
        answered = []
        replies = self.server.complete_all(map(self._body, samples), self.concurrency)
        with closing(replies):
            for sample, reply in zip(samples, replies, strict=True):
                answered.append(self._answered(sample, reply))
                report(len(answered))
        if not any(isinstance(each, Unanswered) for each in answered):
            return answered
        works = self._answers_smallest_request(samples[0])
        return [
            replace(each, server_works=works) if isinstance(each, Unanswered) else each
            for each in answered
        ]

    def _answers_smallest_request(self, sample: Sample) -> bool:
        reply = self.server.complete(smallest_request(self._body(sample)))
        first_token = replace(sample, ids=sample.ids[:1], start=1)
        return not isinstance(self._answered(first_token, reply), Unanswered)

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

    def _answered(self, sample: Sample, reply: Any) -> Sample | Unanswered:
        if isinstance(reply, Unanswered):
            return reply
        choice = first_choice(reply)
        tokens = self._tokens(choice)
        if not tokens:
            reason = "the server gives no answer to it"
        elif not isinstance(tokens, list) or not all(map(self._is_token, tokens)):
            reason = "the server's answer is not in the target's tokens"
        elif choice.get("finish_reason") == "content_filter":
            reason = "the server's filter cut its answer"
        elif choice.get("prompt_token_ids") not in (None, sample.prompt):
            # As SGLang does under --allow-auto-truncate.
            detail = f"it has {sample.start} tokens"
            return Unanswered("the server changed its prompt", detail, "Lower --max-length.")
        else:
            if choice.get("finish_reason") == "stop" and tokens[-1] not in self.encoder.stop_ids:
                tokens = tokens + self._omitted_end_token(choice)
            return self.encoder.answered(sample, tokens[: self.encoder.answer_limit(sample)])
        return Unanswered(reason, f"{choice or reply!s:.200}")

    def _is_token(self, value: Any) -> bool:
        return type(value) is int and 0 <= value < self.vocab_size

    def _tokens(self, choice: dict[str, Any]) -> Any:
        text = choice.get("text")
        if choice.get("token_ids") is not None or not (text and isinstance(text, str)):
            return choice.get("token_ids")
        if not self.has_warned:
            self.has_warned = True
            note("Warning: the server gives no token ids, so its text is tokenized again.")
        return self.encoder.chat.encode(text)

    def _omitted_end_token(self, choice: dict[str, Any]) -> list[int]:
        """The token that ended the answer. Empty if the target has no end token."""
        candidates = [
            choice.get("stop_reason"),  # vLLM
            choice.get("matched_stop"),  # SGLang
            self.encoder.chat.tokenizer.eos_token_id,
            *sorted(self.encoder.stop_ids),
        ]
        for token in candidates:
            if self._is_token(token) and token in self.encoder.stop_ids:
                return [token]
        return []
