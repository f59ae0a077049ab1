"""What /metrics gives. The counters of speculation have vLLM's names, which `eval` reads."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

PREFIX = "blockdraft:"
SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.responses = self.counter("responses", "Replies of the two APIs", "status")
        self.finished = self.counter("finished_answers", "Answers that have ended", "reason")
        self.prompt_tokens = self.counter("prompt_tokens", "Tokens of prefilled prompts")
        self.cached_tokens = self.counter("cached_tokens", "Prompt tokens that were not computed")
        self.generated_tokens = self.counter("generation_tokens", "Tokens of answers")
        self.predicted_tokens = self.counter("predicted_tokens", "Accepted tokens of predictions")
        self.passes = self.counter("spec_decode_num_drafts", "Verification passes, for each answer")
        self.accepted = self.counter("spec_decode_num_accepted_tokens", "Accepted guesses")
        self.accepted_at = self.counter(
            "spec_decode_num_accepted_tokens_per_pos", "Accepted guesses by depth", "position"
        )
        self.busy_seconds = self.counter("engine_seconds", "Time in the engine's steps")
        self.running = self.gauge("num_requests_running", "Answers in the batch")
        self.waiting = self.gauge("num_requests_waiting", "Answers that wait for a row")
        self.first_token_seconds = Histogram(
            f"{PREFIX}time_to_first_token_seconds",
            "From a request's arrival to an answer's first token",
            buckets=SECONDS,
            registry=self.registry,
        )

    def counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, text, labels, registry=self.registry)

    def gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(PREFIX + name, text, labels, registry=self.registry)

    def count_pass(self, produced: int) -> None:
        """One of a pass's tokens is the target's own, and the others are accepted guesses."""
        self.passes.inc()
        self.accepted.inc(produced - 1)
        for position in range(produced - 1):
            self.accepted_at.labels(position).inc()
