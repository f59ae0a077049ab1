"""Our loop, one feature at a time, timed beside its peers in the same run. It needs `dflash`.

Evenly spaced prompts are answered one at a time, with their prefill, by every decoder in a
shuffled order. Whether a prompt counts as looping follows from our plain loop's answer.
"""

import argparse
import json
import random
import time
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from peers import Generate, peers

from blockdraft.config import Sampling
from blockdraft.console import progress
from blockdraft.eval.acceptance import loops
from blockdraft.inference.loop import Decoder, Request
from blockdraft.inference.pair import Pair
from blockdraft.inference.planner import Planner
from blockdraft.inference.rules import rule_for
from blockdraft.run.prompts import prompt_ids
from blockdraft.target.loading import load_target


class Timed(NamedTuple):
    tokens: list[int]
    seconds: float


Round = dict[str, Timed]


def answer(decoder: Decoder, request: Request) -> list[int]:
    return decoder.answers([request])[0].tokens


def ours(pair: Pair, temperature: float) -> dict[str, Generate]:
    sampling, target = Sampling(temperature), pair.target
    rule, generic = rule_for(sampling), load_target(target.identity.name, "fp32", generic=True)
    decoders = {
        "generic": Decoder(generic, rule),
        "plain": Decoder(target, rule),
        "chain": Decoder(target, rule, pair.draft),
        "tree": Decoder(target, rule, pair.draft, Planner(copying=False)),
        "copying": Decoder(target, rule, pair.draft, Planner()),
        "default": pair.decoder(sampling),  # adds the shortlist
        "copying alone": Decoder(target, rule, None, Planner()),
    }
    return {name: partial(answer, decoder) for name, decoder in decoders.items()}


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


def speeds(rounds: list[Round]) -> dict[str, Any]:
    rates = {
        name: sum(len(r[name].tokens) for r in rounds) / sum(r[name].seconds for r in rounds)
        for name in sorted(rounds[0] if rounds else ())
    }
    return {
        "prompts": len(rounds),
        "tokens_per_second": {name: round(rate, 2) for name, rate in rates.items()},
        "default_over": {name: round(rates["default"] / rate, 3) for name, rate in rates.items()},
    }


def summary(rounds: list[Round]) -> dict[str, Any]:
    same = {n: sum(r[n].tokens == r["plain"].tokens for r in rounds) for n in sorted(rounds[0])}
    clean = [each for each in rounds if not loops(each["plain"].tokens)]
    return {**speeds(rounds), "same_as_plain": same, "without_loops": speeds(clean)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--prompts", nargs="+", required=True, help="each as [NAME=]FILE")
    parser.add_argument("--timed", type=int, default=12, help="prompts to time in each file")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--assistant", help="a smaller model, for assisted generation")
    parser.add_argument("--llama-cpp", nargs="+", default=[], help="servers, each as NAME=URL")
    parser.add_argument("--only", nargs="*", help="decoders to time beside plain and default")
    options = parser.parse_args()

    pair = Pair.load(options.draft, None, "fp32", None, None)
    target, decoders = pair.target, ours(pair, options.temperature)
    others = options.temperature, options.assistant, options.llama_cpp
    decoders |= peers(options.draft, target, *others)
    if options.only is not None:
        if unknown := set(options.only) - set(decoders):
            parser.error(f"--only takes {', '.join(decoders)}, not {min(unknown)}")
        decoders = {name: decoders[name] for name in ("plain", "default", *options.only)}
    for generate in decoders.values():  # kernels load, and planners measure their costs
        generate(Request(pair.encode("Hello"), 8))

    rounds = {}
    for name, prompts in prompt_ids(options.prompts, pair.chat, target.shape.context_limit).items():
        spaced = prompts[:: max(1, len(prompts) // options.timed)][: options.timed]
        requests = [Request(ids, options.max_new_tokens, seed) for seed, ids in enumerate(spaced)]
        rounds[name] = race(decoders, requests)
    settings = {
        "target": target.identity.name,
        "max_new_tokens": options.max_new_tokens,
        "temperature": options.temperature,
        "device": target.device.type,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        **{package: version(package) for package in ("torch", "transformers", "dflash")},
    }
    domains = {name: summary(each) for name, each in rounds.items()}
    overall = summary([each for domain in rounds.values() for each in domain])
    print(json.dumps({"settings": settings, "domains": domains, "overall": overall}, indent=2))


if __name__ == "__main__":
    main()
