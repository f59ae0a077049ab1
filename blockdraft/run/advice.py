"""What a draft for some traffic would cost on this machine, and whether to make one."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import ceil
from typing import TypedDict

import torch

from blockdraft.config import defaults_for
from blockdraft.data.encoding import SHORTEST_ANSWER
from blockdraft.draft.config import DraftConfig
from blockdraft.eval.traffic import Limits, Traffic, TrafficFigures
from blockdraft.eval.verdict import USEFUL_LOOKUP
from blockdraft.eval.weak import TOO_LOW
from blockdraft.run.forecast import USUAL_ANSWER, WEIGHTS_PER_TOKEN, Data, rough
from blockdraft.run.memory import draft_weights
from blockdraft.run.pace import (
    Lengths,
    Rates,
    TargetCost,
    answer_seconds,
    measure_rates,
    step_seconds,
)
from blockdraft.run.train import USUAL_EPOCHS
from blockdraft.target.shape import TargetShape
from blockdraft.train.state import Recipe

STRONG_LOOKUP = 2.0  # tokens a pass, which is about what a draft reaches after a short run
NOTABLE_SHARE = 0.1  # of the prompts, lost to a limit
LONG_PREFILL = 0.5  # of a request's time


class Cost(TypedDict):
    """Of answering every distinct prompt that fits, and of the usual passes over those answers."""

    training_tokens: int
    prepare_minutes: float
    steps: int
    train_minutes: float


def trainable(domains: Collection[Traffic], limits: Limits) -> Data:
    """A new answer is taken to be as long as the logged one, within the limits.

    A run answers a prompt once. One that the sample has several times stands for itself alone.
    """
    data = Data()
    for traffic in domains:
        copies = Counter(each.fingerprint for each in traffic.counted)
        for each in traffic.counted:
            weight = (
                traffic.weight if copies[each.fingerprint] == 1 else 1 / copies[each.fingerprint]
            )
            room = limits.max_length - each.prompt
            if room >= SHORTEST_ANSWER:
                answer = min(each.answer or USUAL_ANSWER, limits.max_new_tokens, room)
                data += Data(weight, weight * answer, weight * each.prompt)
    return data


@dataclass(frozen=True)
class Machine:
    """One device here, with a target and a new draft whose weights are not loaded."""

    rates: Rates
    target: TargetCost
    config: DraftConfig
    weights: int  # of the draft

    @classmethod
    def measure(
        cls,
        name: str,
        shape: TargetShape,
        config: DraftConfig,
        device: torch.device,
        dtype: torch.dtype,
    ) -> "Machine":
        target = TargetCost.read(name, shape, dtype, is_sharded=False)
        return cls(measure_rates(device, dtype), target, config, draft_weights(config)[0])

    def cost(self, data: Data) -> Cost:
        if not data.answers:
            return {"training_tokens": 0, "prepare_minutes": 0, "steps": 0, "train_minutes": 0}
        on_gpu = self.rates.device == "cuda"
        recipe = Recipe.default(on_gpu)
        batch_size = defaults_for(on_gpu).batch_size
        answering = answer_seconds(self.rates, self.target, data.lengths, batch_size)
        steps = ceil(USUAL_EPOCHS * data.epoch_steps(recipe))
        live = self.target if on_gpu else None
        step = step_seconds(self.rates, live, self.config, recipe, self.weights, data.lengths, 1)
        return {
            "training_tokens": round(data.tokens),
            "prepare_minutes": data.answers * answering / 60,
            "steps": steps,
            "train_minutes": steps * step / 60,
        }

    def prefill_share(self, lengths: Lengths) -> float:
        """Of the time for one request alone."""
        prefill = answer_seconds(self.rates, self.target, Lengths(lengths.prompt, 1), 1)
        return prefill / answer_seconds(self.rates, self.target, lengths, 1)


def lookup_length(figures: TrafficFigures) -> float | None:
    """Without the answers that loop, unless all do."""
    clean = figures["without_loops"]["lookup"]["acceptance_length"]
    return clean or figures["lookup"]["acceptance_length"]


def advice(
    total: TrafficFigures,
    domains: Mapping[str, TrafficFigures],
    limits: Limits,
    data: Data,
    machine: Machine | None,
    break_even: float,
) -> list[str]:
    """The last sentence says what to do."""
    lines = limit_advice(total, limits)
    lookup = lookup_length(total)
    if machine and total["answers"]:
        lengths = Lengths(
            total["prompt_tokens"] / total["prompts"], total["answer_tokens"] / total["answers"]
        )
        share = machine.prefill_share(lengths)
        if share > LONG_PREFILL:
            lines.append(
                f"Prompts take about {share:.0%} of a request's time here, which no speculation "
                "shortens. Turn on your engine's prefix cache."
            )
    weak = [
        name for name, each in domains.items() if (lookup_length(each) or STRONG_LOOKUP) < TOO_LOW
    ]
    if lookup and lookup >= STRONG_LOOKUP and weak:
        lines.append(f"Lookup is weak on {', '.join(weak)}, so a draft may pay for that traffic.")
    return [*lines, conclusion(lookup, data, machine, break_even)]


def limit_advice(total: TrafficFigures, limits: Limits) -> list[str]:
    lines = []
    if total["too_long"] > NOTABLE_SHARE * total["prompts"]:
        lines.append(
            f"--max-length {limits.max_length} would skip "
            f"{total['too_long'] / total['prompts']:.0%} of the prompts. "
            f"To fit 19 in 20 with their answers takes {total['fitting_max_length']}."
        )
    if total["cut_short"] > NOTABLE_SHARE * total["prompts"]:
        lines.append(
            f"The limits would cut {total['cut_short'] / total['answers']:.0%} of the answers. "
            f"To keep 19 in 20 whole takes --max-new-tokens {total['fitting_max_new_tokens']} "
            f"and --max-length {total['fitting_max_length']}."
        )
    return lines


def conclusion(lookup: float | None, data: Data, machine: Machine | None, break_even: float) -> str:
    if lookup is None:
        rival = "No answers are logged, so what n-gram lookup would accept is not known."
    else:
        needed = max(TOO_LOW, lookup * break_even)
        rival = (
            f"N-gram lookup makes {lookup:.2f} tokens a pass, so a draft pays from {needed:.2f}."
        )
    if lookup is not None and lookup >= STRONG_LOOKUP:
        return (
            f"{rival} A short run seldom gets there. Turn on n-gram lookup, and train no draft yet."
        )
    if not data.answers:
        return f"{rival} No prompt could train under these limits, so train no draft yet."
    meanwhile = " Turn on n-gram lookup meanwhile." if (lookup or 0) >= USEFUL_LOOKUP else ""
    if machine and data.tokens < (least := machine.weights / WEIGHTS_PER_TOKEN):
        return (
            f"{rival} A new draft needs {rough(least)} answer tokens, and these give "
            f"{rough(data.tokens)}. Collect more, or adapt a trained draft with --init.{meanwhile}"
        )
    return f"{rival} A draft is worth a try: the verdict of `blockdraft run` will tell.{meanwhile}"
