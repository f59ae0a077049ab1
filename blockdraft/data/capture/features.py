"""Features from a server, asked for before a step needs them."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from threading import Thread

from blockdraft import ranks
from blockdraft.config import AHEAD_GB, FeatureSettings
from blockdraft.console import duration, note
from blockdraft.data.capture.base import Capture, Captured, Prompt, ServerFault
from blockdraft.data.features import GB, Features, Wanted
from blockdraft.data.server import WAITING_SECONDS
from blockdraft.data.shards import Sample, longest_length
from blockdraft.target.trace import Trace

MOST_REQUESTS = 32  # of one process, beside those of the micro-batch that it works on
PATIENT_SECONDS = 5  # for which a reply is still awaited once the job is told to stop


def prompt_of(wanted: Wanted) -> Prompt:
    sample, positions = wanted
    return Prompt(sample.ids[: positions[-1] + 1].tolist(), int(positions[0]))


def start(capture: Capture, prompt: Prompt) -> Future[Captured]:
    """In a daemon. The interpreter would wait for an executor's threads, through any stall."""
    reply: Future[Captured] = Future()

    def fetch() -> None:
        try:
            reply.set_result(capture.fetch(prompt))
        except Exception as error:  # noqa: BLE001 (the thread that waits for the reply raises it)
            reply.set_exception(error)

    Thread(target=fetch, daemon=True).start()
    return reply


@dataclass
class Window:
    """The next prompts of a sequence that is known beforehand, with their requests under way."""

    capture: Capture
    upcoming: Iterator[Prompt]
    most_tokens: float
    is_stopping: Callable[[], bool]
    started: deque[tuple[Prompt, Future[Captured]]] = field(default_factory=deque)
    following: Prompt | None = None  # drawn from `upcoming`, but there was no room for it

    def fill(self) -> None:
        """One request is under way even if it alone is too large."""
        while len(self.started) < MOST_REQUESTS:
            self.following = self.following or next(self.upcoming, None)
            if self.following is None:
                return
            tokens = len(self.following.ids) + sum(len(each.ids) for each, _ in self.started)
            if self.started and tokens > self.most_tokens:
                return
            self.started.append((self.following, start(self.capture, self.following)))
            self.following = None

    def take(self, prompt: Prompt) -> Future[Captured] | None:
        """None unless it is the next."""
        if not self.started or self.started[0][0] != prompt:
            return None
        _, reply = self.started.popleft()
        self.fill()
        return reply


class ServerFeatures(Features):
    """Nothing is cached. --cache-gb can only lower the bound on what runs ahead."""

    def __init__(self, capture: Capture, taps: tuple[int, ...], settings: FeatureSettings) -> None:
        super().__init__(capture.target, taps, [], settings)
        self.capture = capture
        self.windows: list[Window] = []  # a validation's lies on top of training's

    def check_lengths(self, domains: Iterable[Sequence[Sample]]) -> None:
        """Refuse a server whose context is too short for these. All ranks call it together."""
        longest = max((longest_length(samples) for samples in domains if samples), default=0)
        ranks.on_main(partial(self.capture.check_length, longest))

    @contextmanager
    def ahead(
        self, upcoming: Iterable[Wanted], is_stopping: Callable[[], bool] = lambda: False
    ) -> Iterator[None]:
        capture = self.capture
        values = len(capture.layers) * self.target.shape.hidden_size
        room = min(AHEAD_GB, self.settings.cache_gb) * GB
        most_tokens = room / (values * capture.bytes_per_value)
        window = Window(capture, map(prompt_of, upcoming), most_tokens, is_stopping)
        self.windows.append(window)
        try:
            window.fill()
            yield
        finally:
            self.windows.pop()  # what is still under way ends by itself, and deletes its file

    def get(self, wanted: Sequence[Wanted]) -> list[Trace]:
        prompts = [prompt_of(each) for each in wanted]
        replies = deque(map(self._request, prompts))
        return [
            self.capture.trace(self._result(replies.popleft()), prompt, positions, self.taps)
            for prompt, (_, positions) in zip(prompts, wanted, strict=True)
        ]

    def _request(self, prompt: Prompt) -> Future[Captured]:
        early = self.windows[-1].take(prompt) if self.windows else None
        return early or start(self.capture, prompt)

    def _result(self, reply: Future[Captured]) -> Captured:
        url = self.capture.server.url
        begun = time.monotonic()
        noted = begun
        while wait([reply], PATIENT_SECONDS).not_done:
            if any(window.is_stopping() for window in self.windows):
                raise ServerFault(f"The job was stopped while it waited for {url}")
            if time.monotonic() - noted >= WAITING_SECONDS:
                noted = time.monotonic()
                note(f"Waiting for features from {url}: {duration(noted - begun)}.")
        return reply.result()
