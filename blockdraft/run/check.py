"""`check`: decode with a draft and without, and compare."""

from dataclasses import asdict, replace
from typing import Any

from blockdraft.config import (
    DEFAULT_NEW_TOKENS,
    ColumnSettings,
    Options,
    PromptSettings,
    Sampling,
    Selection,
    Speculation,
)
from blockdraft.console import progress
from blockdraft.eval.lossless import distribution, equality, python_share
from blockdraft.inference.loop import SPECULATIVE_BATCH, Answer, Decoder, Request
from blockdraft.inference.pair import Pair
from blockdraft.inference.rules import rule_for
from blockdraft.run.local import load_pair, longest
from blockdraft.run.prompts import Prompts

SCHEMA_VERSION = 1
PROMPTS = 8  # of each domain
TEMPERATURE = 0.8  # where the user's own sampling is greedy


def decoded(label: str, decoder: Decoder, requests: list[Request], rows: int) -> list[Answer]:
    answers: list[Answer] = []
    with progress(label) as show:
        for answer in decoder.decode(requests, rows):
            answers.append(answer)
            show(len(answers) / len(requests), f"{len(answers)} answers")
    return sorted(answers, key=lambda answer: answer.index)


def check_draft(options: Options) -> dict[str, Any]:
    selection, limits = options[Selection], options[PromptSettings]
    selection = replace(selection, limit=selection.limit or PROMPTS)
    prompts = Prompts.read(selection, options[ColumnSettings])
    pair = load_pair(options, prompts.draft)
    limit, tokens = longest(pair, limits), limits.max_new_tokens or DEFAULT_NEW_TOKENS
    encoded = (ids for each in prompts.encoded(pair.chat, limit).values() for ids in each)
    sampling = options[Sampling]
    seed = sampling.seed or 0
    requests = [
        Request(ids, max(1, min(tokens, limit - len(ids))), seed + n)
        for n, ids in enumerate(encoded)
    ]
    return run_checks(pair, requests, replace(sampling, seed=seed), options[Speculation].tree_nodes)


def run_checks(
    pair: Pair, requests: list[Request], asked: Sampling, nodes: int | None
) -> dict[str, Any]:
    target, asked = pair.target, replace(asked, temperature=asked.temperature or TEMPERATURE)
    checks: dict[str, Any] = {}
    python: dict[str, Any] = {}

    def texts(answers: list[Answer]) -> list[str]:
        # A target with no chat template continues the prompt's own code.
        raw = pair.chat.is_raw
        return [pair.chat.text(a.request.prompt * raw + a.tokens) for a in answers]

    for name, temperature in (("greedy", 0.0), ("same_seed", asked.temperature)):
        sampling = replace(asked, temperature=temperature, verify="coupled")
        ways = {
            "plain": (Decoder(target, rule_for(sampling)), SPECULATIVE_BATCH),
            "chain": (pair.decoder(sampling, chain=True), SPECULATIVE_BATCH),
            "tree": (pair.decoder(sampling, nodes), 1),
        }
        found = {w: decoded(f"Checking {name}, {w}", d, requests, n) for w, (d, n) in ways.items()}
        for way in ("chain", "tree"):
            checks[f"{name}_{way}"] = equality(target, sampling, found[way], found["plain"])
        if temperature and asked.verify != "coupled":
            decoder = pair.decoder(asked, nodes)
            found["tree"] = decoded(
                f"Checking {asked.verify}", decoder, requests, SPECULATIVE_BATCH
            )
        python["sampled" if temperature else "greedy"] = {
            "draft": python_share(texts(found["tree"])),
            "plain": python_share(texts(found["plain"])),
        }
    checks["distribution"] = distribution(target, asked, found["tree"])
    settings = asdict(asked) | {"target": target.identity.name}
    return {
        "schema_version": SCHEMA_VERSION,
        "settings": settings | {"dtype": str(target.dtype).removeprefix("torch.")},
        "passed": all(each["passed"] for each in checks.values()),
        "checks": checks,
        "python": python,
    }
