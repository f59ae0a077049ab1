"""Prompts that a server does not answer: each is skipped, unless most are."""

from dataclasses import dataclass, field

from blockdraft.errors import InputError

LONGEST_LEAD = 16  # of failures over answers; if 3 in 10 fail, chance gives it once in a million
CHECK_TARGET = "Check that it serves --target."


@dataclass(frozen=True)
class Unanswered:
    """In place of an answer, where the fault may lie with this prompt alone."""

    reason: str  # the same for all of its kind, as skips are counted by it
    detail: str  # what the server said
    fix: str = CHECK_TARGET  # if most prompts fail in this way
    server_works: bool = False  # whether it then answered the smallest request

    def place(self, where: str) -> str:
        """The prompt's place in a warning, with the server's words."""
        return f"{where} ({self.detail})"


@dataclass
class Failures:
    """Tells a few bad prompts from a wrong server, which would have all prompts skipped."""

    answered: int = 0
    unanswered: list[tuple[str, Unanswered]] = field(default_factory=list)  # each with its place
    lead: int = 0  # so that a server which turns wrong late is caught as soon as one that starts so
    is_later_round: bool = False  # whose few new prompts may all be bad

    def add(self, answered: int, unanswered: list[tuple[str, Unanswered]]) -> None:
        self.answered += answered
        self.unanswered += unanswered
        self.lead = max(0, self.lead + len(unanswered) - answered)

    def stop_if_most(self, is_end: bool) -> None:
        """Before the prompts' end, a few failures in a row may be chance."""
        if self.lead >= LONGEST_LEAD or (is_end and self._blames_server()):
            where, last = self.unanswered[-1]
            raise InputError(
                f"Most prompts get no answer, such as {where}: {last.reason}: {last.detail}. "
                f"{last.fix}"
            )

    def _blames_server(self) -> bool:
        if self.is_later_round and all(failure.server_works for _, failure in self.unanswered):
            return False
        return len(self.unanswered) > self.answered
