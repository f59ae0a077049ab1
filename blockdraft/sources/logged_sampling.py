"""The sampling and the limits that logged requests set. They are counted, and never used.

Answers are made under one sampling for all prompts, so the user is told where the log differs.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from blockdraft.config import Sampling, flag
from blockdraft.console import note
from blockdraft.sources.example import Conversation
from blockdraft.sources.fields import Fields

# A request's key, and our setting of the same meaning.
SETTINGS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
}
WITHOUT_SETTING = (
    "stop",
    "stop_sequences",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "response_format",
)
SET = "set"  # in place of a value that may be the user's text


def as_number(value: object) -> float | None:
    """A table's cell holds it as text."""
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def logged_sampling(fields: Fields) -> dict[str, float | str] | None:
    found: dict[str, float | str] = {}
    for key in SETTINGS.keys() & fields.keys():
        if (number := as_number(fields[key])) is not None:
            found[SETTINGS[key]] = number
    for key in WITHOUT_SETTING:
        if fields.get(key) and as_number(fields[key]) != 0:
            found[key] = SET
    return found or None


class LoggedSampling:
    def __init__(self) -> None:
        self.records = 0
        self.values: defaultdict[str, Counter[float | str]] = defaultdict(Counter)

    def counting(self, conversations: Iterable[Conversation]) -> Iterator[Conversation]:
        for conversation in conversations:
            self.records += 1
            for name, value in (conversation.sampling or {}).items():
                self.values[name][value] += 1
            yield conversation

    def differences(self, sampling: Sampling, max_new_tokens: int) -> list[str]:
        """Each setting that differs from these in some request, with its commonest value."""
        used = {name: getattr(sampling, name, max_new_tokens) for name in SETTINGS.values()}
        ignored = []
        for name, values in sorted(self.values.items()):
            others = Counter({value: n for value, n in values.items() if value != used.get(name)})
            if not others:
                continue
            ((value, _),) = others.most_common(1)
            where = f"in {others.total():,} of {self.records:,} records"
            if name in used:
                ignored.append(
                    f"{name} {where} (most often {value:g}; {flag(name)} is {used[name]:g})"
                )
            else:
                ignored.append(f"{name} {where}")
        return ignored

    def warn_if_ignored(self, sampling: Sampling, max_new_tokens: int) -> None:
        if ignored := self.differences(sampling, max_new_tokens):
            note(
                f"Warning: the logged sampling and limits are ignored: {'; '.join(ignored)}. "
                "All answers follow the flags, so set those as you serve."
            )
