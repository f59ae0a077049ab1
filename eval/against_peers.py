"""What our plain loop, n-gram lookup and the draft each earn, timed beside peers in the same run.

Evenly spaced prompts are answered one at a time, with their prefill, by every decoder in a
shuffled order. Whether a prompt counts as looping follows from our plain loop's answer. It needs
the `dflash` package.

Of our decoders, `lookup` has no draft, `chain` and `tree` have no lookup, and `default` has all
that is given. With --corpus, `lookup+corpus` has no draft and `draft+lookup` has no corpus.
"""

import argparse
import json
import random
import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from peers import Answer, Generate, engine_peers, transformers_peers

from blockdraft.config import Sampling
from blockdraft.console import progress
from blockdraft.data.loops import loops
from blockdraft.eval.benchmarking import machine
from blockdraft.eval.evaluation import seeded_requests
from blockdraft.eval.prompts import prompt_ids
from blockdraft.inference.costs import measure_costs
from blockdraft.inference.engine import Engine
from blockdraft.inference.models import Models
from blockdraft.inference.planner import AdaptivePlanner
from blockdraft.inference.sequence import Request
from blockdraft.run.corpus import read_corpus


class Timed(NamedTuple):
    answer: Answer
    seconds: float


Round = dict[str, Timed]  # one prompt, by decoder


def with_engine(engine: Engine, request: Request) -> Answer:
    (sequence,) = engine.generate([request])
    return Answer(sequence.tokens, passes=len(sequence.produced))


def ours(models: Models) -> dict[str, Generate]:
    default = models.tree_engine()
    costs = partial(measure_costs, models.target, default.proposer)
    engines = {
        "plain": models.plain_engine(),
        "lookup": Models(models.target, None, models.chat).tree_engine(),
        "chain": models.chain_engine(),
        "tree": Engine(models.target, default.proposer, AdaptivePlanner(costs, uses_lookup=False)),
        "default": default,
    }
    if models.corpus is not None:
        engines["lookup+corpus"] = replace(models, draft=None).tree_engine()
        engines["draft+lookup"] = Engine(models.target, default.proposer, AdaptivePlanner(costs))
    return {name: partial(with_engine, engine) for name, engine in engines.items()}


def race(decoders: dict[str, Generate], requests: list[Request]) -> list[Round]:
    rounds: list[Round] = []
    with progress("Timing") as show:
        for number, request in enumerate(requests):
            rounds.append({})
            for name in random.Random(number).sample(list(decoders), len(decoders)):
                begun = time.perf_counter()
                rounds[-1][name] = Timed(decoders[name](request), time.perf_counter() - begun)
            show((number + 1) / len(requests), f"{number + 1} prompts")
    return rounds


def figures(rounds: list[Round]) -> dict[str, Any]:
    if not rounds:
        return {"prompts": 0}
    speeds = {}
    tokens_per_pass = {}
    for name in sorted(rounds[0]):
        answers = [each[name].answer for each in rounds]
        tokens = sum(len(answer.tokens) for answer in answers)
        speeds[name] = tokens / sum(each[name].seconds for each in rounds)
        if passes := sum(answer.passes for answer in answers):
            tokens_per_pass[name] = round((tokens - len(answers)) / passes, 3)  # less the prefills
    return {
        "prompts": len(rounds),
        "tokens_per_second": {name: round(speed, 2) for name, speed in speeds.items()},
        "tokens_per_pass": tokens_per_pass,
        "over_plain": {name: round(speed / speeds["plain"], 3) for name, speed in speeds.items()},
        "default_over": {name: round(speeds["default"] / s, 3) for name, s in speeds.items()},
    }


def summary(rounds: list[Round]) -> dict[str, Any]:
    same = {
        name: sum(each[name].answer.tokens == each["plain"].answer.tokens for each in rounds)
        for name in sorted(rounds[0])
    }
    clean = [each for each in rounds if not loops(each["plain"].answer.tokens)]
    return {**figures(rounds), "same_as_plain": same, "without_loops": figures(clean)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--corpus", help="a run, in whose training answers to look up n-grams")
    parser.add_argument("--prompts", nargs="+", required=True, help="each as [NAME=]FILE")
    parser.add_argument("--timed", type=int, default=12, help="prompts to time in each file")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--assistant", help="a smaller model, for assisted generation")
    parser.add_argument("--llama-cpp", nargs="+", default=[], help="servers, each as NAME=URL")
    parser.add_argument("--openvino", help="the target's GGUF file, for openvino-genai")
    parser.add_argument("--only", nargs="*", help="what to time beside plain, default and engines")
    options = parser.parse_args()

    corpus = read_corpus(options.corpus) if options.corpus else None
    models = Models.load(options.draft, precision="fp32", corpus=corpus)
    target = models.target
    sampling = Sampling(options.temperature)
    decoders = ours(models)
    engines = engine_peers(options.llama_cpp, options.openvino)
    if options.only is None or set(options.only) - set(decoders) - set(engines):
        decoders |= transformers_peers(options.draft, target, options.assistant)
    if options.only is not None:
        if unknown := set(options.only) - set(decoders) - set(engines):
            parser.error(f"--only takes {', '.join(decoders)}, not {min(unknown)}")
        chosen = {"plain", "default", *options.only}
        decoders = {name: each for name, each in decoders.items() if name in chosen}
    decoders |= engines
    for generate in decoders.values():  # kernels load, and planners measure their costs
        generate(Request(models.encode("Hello"), 8, sampling))

    rounds = {}
    files = prompt_ids(options.prompts, models.chat, target.shape.context_limit)
    for name, prompts in files.items():
        spaced = prompts[:: max(1, len(prompts) // options.timed)][: options.timed]
        rounds[name] = race(decoders, seeded_requests(spaced, sampling, options.max_new_tokens))
    settings = {
        "target": target.identity.name,
        "max_new_tokens": options.max_new_tokens,
        "temperature": options.temperature,
        "machine": machine(),
    }
    domains = {name: summary(each) for name, each in rounds.items()}
    overall = summary([each for domain in rounds.values() for each in domain])
    print(json.dumps({"settings": settings, "domains": domains, "overall": overall}, indent=2))


if __name__ == "__main__":
    main()
