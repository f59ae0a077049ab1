"""Whether to serve a draft or n-gram lookup, as results and model cards store it and say it.

It holds numbers and fixed words only, so a stranger's card can put no text into a page.
"""

from dataclasses import dataclass, field
from types import NoneType
from typing import Any

from blockdraft.formats.dflash import read_key

PROMPTS_FOR_VERDICT = 20
IN_ENGINE = {
    "draft": "use the draft",
    "lookup": "use n-gram lookup, not the draft",
    "plain": "use neither the draft nor n-gram lookup",
    None: "not shown either way, so keep n-gram lookup",
}
IN_LOOP = {
    "draft": "use the draft with n-gram lookup",
    "lookup": "use n-gram lookup without the draft",
    None: "not shown either way",
}
WARNINGS = {
    "untrained": "The draft is untrained, as it had too few steps. Raise --minutes or --steps.",
    "few_steps": "The draft had too few steps for its size. Raise --minutes or --steps.",
    "overfit": "The draft overfits: it guesses its training answers far better than others. "
    "Add prompts, not steps.",
    "few_prompts": f"Too few prompts: a verdict needs {PROMPTS_FOR_VERDICT} that the draft did not "
    "train on and whose answers do not loop.",
    "foreign_answers": "Most tokens of the replayed answers are not the target's first choice. "
    "Unless it sampled them, its own answers will give other figures.",
}
NUMBERS = ("draft", "lookup", "draft_tree", "lookup_tree", "break_even", "timed_ratio")


@dataclass(frozen=True)
class Verdict:
    engine: str | None  # a key of IN_ENGINE
    loop: str | None  # a key of IN_LOOP
    prompts: int  # that it rests on
    guesses: int | None = None  # in each pass, as many as pay
    # Acceptance lengths:
    draft: float | None = None
    lookup: float | None = None
    draft_tree: float | None = None
    lookup_tree: float | None = None
    has_corpus: bool = False  # in both trees
    break_even: float | None = None  # the ratio to lookup at which the draft's own pass is paid
    timed_ratio: float | None = None  # our loop's speed with the draft over without, if it decided
    warnings: list[str] = field(default_factory=list)  # keys of WARNINGS

    @property
    def is_green(self) -> bool:
        return self.engine == "draft" and not self.warnings

    def sentences(self) -> list[str]:
        engine = f"In an engine: {IN_ENGINE[self.engine]}."
        if self.draft and self.lookup and self.break_even:
            engine += (
                f" On {self.prompts:,} prompts the draft makes {self.draft:.2f} tokens a pass and "
                f"lookup {self.lookup:.2f}. A draft pays from about {self.break_even:.2f} times "
                "lookup's figure, and seldom under 1.5."
            )
        loop = f"In blockdraft's loop: {IN_LOOP[self.loop]}."
        if self.draft_tree and self.lookup_tree:
            corpus = " in the context and the run's answers (--corpus)" if self.has_corpus else ""
            loop += (
                f" Lookup{corpus} makes {self.lookup_tree:.2f} tokens a pass, "
                f"and {self.draft_tree:.2f} with the draft."
            )
        if self.timed_ratio:
            loop += f" Timed, the draft makes it {self.timed_ratio:.2f} times as fast."
        return [engine, loop, *(WARNINGS[each] for each in self.warnings)]

    def to_json(self) -> dict[str, Any]:
        return {
            "engine": self.engine,
            "loop": self.loop,
            "prompts": self.prompts,
            "guesses": self.guesses,
            **{key: getattr(self, key) for key in NUMBERS},
            "has_corpus": self.has_corpus,
            "warnings": self.warnings,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Verdict":
        """Words that only a later release knows are passed over."""
        engine = read_key(stored, "engine", str, NoneType)
        loop = read_key(stored, "loop", str, NoneType)
        return cls(
            engine=engine if engine in IN_ENGINE else None,
            loop=loop if loop in IN_LOOP else None,
            prompts=read_key(stored, "prompts", int),
            guesses=read_key(stored, "guesses", int, NoneType),
            has_corpus=read_key(stored, "has_corpus", bool),
            warnings=[each for each in read_key(stored, "warnings", list) if each in WARNINGS],
            **{key: read_key(stored, key, int, float, NoneType) for key in NUMBERS},
        )
