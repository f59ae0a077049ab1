"""Decode a domain's prompts, and time the chain and the trees beside plain decoding."""

import time
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace

import torch._dynamo.utils

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.console import note, progress
from blockdraft.eval.answered import Answered, Timing
from blockdraft.eval.lossless import first_difference
from blockdraft.eval.results import Batched
from blockdraft.inference.engine import Engine
from blockdraft.inference.graphs import pool_of
from blockdraft.inference.sequence import Request, Sequence

MOST_RUNS = 10  # for one timing


def time_prompts(
    name: str, engines: dict[str, Engine], requests: list[Request], budget: Budget
) -> dict[int, Answered]:
    """By the index of the request. Each rank decodes its own one by one, with each of `engines`
    and plainly, while time is left. Speeds are those of one device."""
    target = engines["chain"].target
    ways = engines | {"plain": Engine(target)}
    own = ranks.share(list(enumerate(requests)))
    answered: dict[int, Answered] = {}
    with target.with_dummy_forwards(), progress(f"Timing {name}") as show:
        if own:
            for engine in ways.values():
                warm_up(engine, own[0][1])
        begun = time.monotonic()
        for index, request in own:
            if answered and (time.monotonic() - begun) / len(answered) > budget.left():
                break
            timings = {way: timed(engine, request) for way, engine in ways.items()}
            each = answered[index] = Answered(timings["chain"].answer, timings=timings)
            if not request.rule.draws_chain:  # under a rejection rule, other tokens are no fault
                for way in engines:
                    pair = timings[way].answer, timings["plain"].answer
                    each.differences[way] = first_difference(target, 1 + index, *pair)
            share = max(len(answered) / len(own), budget.share_after(time.monotonic() - begun))
            show(share, f"{len(answered)} prompts")
    return dict(ranks.concatenate(list(answered.items())))


def decode_together(name: str, engine: Engine, requests: list[Request]) -> list[Sequence]:
    """All ranks' answers, in the order of the requests."""
    own = {index: engine.submit(each) for index, each in ranks.share(list(enumerate(requests)))}
    done = 0
    with engine.target.with_dummy_forwards(), closing(engine), progress(f"Decoding {name}") as show:
        for sequence in engine.run():
            if sequence.finished:
                done += 1
                show(done / len(own), f"{done} prompts")
    answers = dict(ranks.concatenate(list(own.items())))
    return [answers[index] for index in range(len(requests))]


def warm_up(engine: Engine, request: Request) -> None:
    """A kernel's first call is slow, and a planner first measures its costs."""
    engine.generate([replace(request, max_new_tokens=min(3, request.max_new_tokens))])


def timed(engine: Engine, request: Request) -> Timing:
    """One request alone, its prefill included."""
    (answer,), seconds = timed_together(engine, [request])
    return Timing(answer, seconds)


def timed_together(engine: Engine, requests: Collection[Request]) -> tuple[list[Sequence], float]:
    """The answers, and their seconds with no CUDA graph being recorded and nothing compiled.

    The shapes that a run meets depend on its answers. So one that met a new shape serves as the
    warm-up of another. An engine has few shapes, and keeps their graphs.
    """
    for _ in range(MOST_RUNS):
        before = first_uses(engine)
        begun = time.perf_counter()
        answers = engine.generate(requests)
        seconds = time.perf_counter() - begun
        if first_uses(engine) == before:
            return answers, seconds
    note("Warning: graphs were recorded or compiled during a timing, so its speed is too low.")
    return answers, seconds


def first_uses(engine: Engine) -> int:
    """The graphs that were recorded or compiled, by any engine or by a planner's measuring."""
    captures = pool_of(engine.target.device).captures if engine.target.uses_graphs else 0
    return captures + torch._dynamo.utils.counters["stats"]["unique_graphs"]


def batched_speed(chain: Engine, plain: Engine, requests: list[Request]) -> Batched:
    """With as many requests at once on each device as the engines take."""
    own = ranks.share(requests)

    def tokens_per_second(engine: Engine) -> float:
        # A large batch's cache fills the memory, so each engine frees its own for the next.
        with engine.target.with_dummy_forwards(), closing(engine):
            first = own[: engine.max_batch_size]
            engine.generate(replace(request, max_new_tokens=2) for request in first)
            answers, seconds = timed_together(engine, own)
        tokens = sum(len(answer.tokens) for answer in answers)
        return sum(ranks.gather(tokens)) / sum(ranks.gather(seconds))

    speed = tokens_per_second(chain)
    plain_speed = tokens_per_second(plain)
    return {
        "batch_size": chain.max_batch_size,
        "prompts": len(requests),
        "tokens_per_second": speed,
        "plain_tokens_per_second": plain_speed,
        "speedup": speed / plain_speed,
    }
