"""A server starts with no draft, and learns from requests that come with idle time between them.

    python eval/serve_learning.py --traffic runs/default --out runs/learned

The requests are the prompts of a prepared run. The server never gets those that follow them: their
answers are replayed with what its folder held along the way, and some are then decoded and timed.
The wait is a request's time to its first token, less that of the same request to a server without
--learn. It prints JSON.
"""

import argparse
import json
import random
import shutil
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from server_process import ServerProcess, chunks_of, serving

from blockdraft.config import FeatureSettings
from blockdraft.console import progress
from blockdraft.data.domains import Domain
from blockdraft.data.features import Features
from blockdraft.data.loops import loops
from blockdraft.data.shards import Sample
from blockdraft.eval.benchmarking import all_answers
from blockdraft.formats.card import Card
from blockdraft.formats.reading import load_draft
from blockdraft.inference.models import Models, for_decoding
from blockdraft.inference.sequence import Request
from blockdraft.run.corpus import read_corpus
from blockdraft.run.folder import RunFolder
from blockdraft.serve.learning.promotion import replayed

UNSEEN = 200  # prompts
CURVES = {
    "context": "Lookup in the context",
    "answers": "and in the served answers",
    "draft": "and the learned draft",
}


class Served(NamedTuple):
    first_token_seconds: float
    met_learner: bool  # whether it had steps to take when the request came


def first_token_seconds(server: ServerProcess, prompt: list[int], tokens: int) -> float:
    """The stream is read to its end."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
    begun = time.perf_counter()
    times = []
    with server.send(body, "/v1/completions") as connection:
        for chunk in chunks_of(connection.getresponse()):
            (choice,) = chunk["choices"]
            if choice["text"] or choice["finish_reason"]:
                times.append(time.perf_counter() - begun)
    return times[0]


def keep_snapshot(run: RunFolder, folder: Path) -> None:
    for part in (run.data, run.draft):
        if part.exists():
            shutil.copytree(part, folder / part.name, ignore=shutil.ignore_patterns(".*"))


def replay_traffic(
    options: argparse.Namespace, target: str, prompts: list[list[int]], tokens: int
) -> list[Served]:
    """Idle times are drawn evenly from none to twice their mean."""
    run = RunFolder(options.out / "run")
    idle_times = random.Random(0)
    served = []
    with (
        serving("--target", target, "--learn", run.path) as server,
        progress("Serving") as show,
    ):
        for number, prompt in enumerate(prompts, 1):
            met_learner = bool(server.metric("learn_earned_steps"))
            seconds = first_token_seconds(server, prompt, tokens)
            served.append(Served(seconds, met_learner))
            time.sleep(idle_times.uniform(0, 2 * options.idle_seconds))
            if number % options.every == 0 or number == len(prompts):
                keep_snapshot(run, options.out / f"after-{number:05d}")
            show(number / len(prompts), f"{number} requests")
        server.process.terminate()
        server.process.wait()
    return served


def waits(target: str, prompts: list[list[int]], served: list[Served]) -> dict[str, Any]:
    with serving("--target", target) as server:
        usual = [first_token_seconds(server, prompt, 1) for prompt in prompts]
    pairs = zip(served, usual, strict=True)
    extra = [each.first_token_seconds - seconds for each, seconds in pairs if each.met_learner]
    return {
        "requests_during_training": len(extra),
        "median_seconds_without_learning": round(median(usual), 3),
        "median_extra_seconds": round(median(extra), 3),
        "most_extra_seconds": round(max(extra), 3),
    }


def ways_of(plain: Models, snapshot: RunFolder) -> dict[str, Models]:
    """Until a draft goes live, the third way is the second."""
    with_answers = replace(plain, corpus=read_corpus(str(snapshot.path)).ngrams)
    draft = None
    if snapshot.has_draft():
        draft = for_decoding(load_draft(str(snapshot.draft)), plain.target)
    return {"context": plain, "answers": with_answers, "draft": replace(with_answers, draft=draft)}


def curve_point(
    plain: Models, snapshot: RunFolder, unseen: list[Sample], features: Features, nodes: int
) -> dict[str, Any]:
    ways = ways_of(plain, snapshot)
    return {
        "requests": int(snapshot.path.name.removeprefix("after-")),
        "draft_step": Card.read(str(snapshot.draft)).steps if snapshot.has_draft() else None,
        **{
            name: round(replayed(models, unseen, features, nodes).tokens_per_pass, 3)
            for name, models in ways.items()
        },
    }


def decoded(ways: dict[str, Models], unseen: list[Sample]) -> dict[str, Any]:
    """As the server decodes: trees as wide as is fastest, and a draft only while it pays."""
    engines = {
        name: Models(each.target, each.draft, each.chat, each.corpus).serving_engine(1, None)
        for name, each in ways.items()
    }
    engines["plain"] = ways["context"].plain_engine()
    seconds = dict.fromkeys(engines, 0.0)
    produced: dict[str, list[int]] = {name: [] for name in engines}
    differing = 0
    order = random.Random(0)
    for sample in unseen:
        for name in order.sample(list(engines), len(engines)):
            begun = time.perf_counter()
            (sequence,) = engines[name].generate([Request(sample.prompt, len(sample.answer))])
            seconds[name] += time.perf_counter() - begun
            produced[name] += sequence.produced
            differing += sequence.tokens != sample.answer
    figures = {
        name: {
            "tokens_per_pass": round(sum(counts) / len(counts), 3),
            "speed": round(seconds["plain"] / seconds[name], 3),
        }
        for name, counts in produced.items()
    }
    return {"prompts": len(unseen), "differing_answers": differing, **figures}


def draw(curve: list[dict[str, Any]], nodes: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, label in CURVES.items():
        axes.plot(*zip(*((each["requests"], each[name]) for each in curve), strict=True), ".-")
        axes.lines[-1].set_label(label)
    axes.set(xlabel="Requests served", ylabel=f"Tokens per pass, on a tree of {nodes} nodes")
    axes.set(xlim=0, ylim=1)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traffic", type=Path, required=True, help="a prepared run")
    parser.add_argument("--skip", type=int, default=0, help="its first prompts")
    parser.add_argument("--unseen", type=Path, help="a prepared run to report on instead")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--idle-seconds", type=float, default=1.0, help="between two, on average")
    parser.add_argument("--every", type=int, default=50, help="requests between two points")
    parser.add_argument("--nodes", type=int, default=8)
    parser.add_argument("--timed", type=int, default=40, help="of the unseen prompts")
    parser.add_argument("--figure", type=Path, help="draw the curves here")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    traffic = all_answers(options.traffic)[options.skip :]
    prompts = [sample.prompt for sample in traffic[: options.requests]]
    later = all_answers(options.unseen) if options.unseen else traffic[options.requests :]
    unseen = [sample for sample in later[:UNSEEN] if not loops(sample.answer)]
    reported = options.unseen or options.traffic
    manifest = Domain.open(reported).manifest
    target = manifest.origin.target.name
    tokens = manifest.settings["max_new_tokens"]
    options.out.mkdir(parents=True)
    served = replay_traffic(options, target, prompts, tokens)
    waited = waits(target, prompts, served)

    run = RunFolder(options.out / "run")
    last = run.last_checkpoint()
    assert last is not None, "too few requests to train on"
    plain = Models.load(None, target)
    taps = last.state.setup.config.target_layer_ids
    features = Features(plain.target, taps, [RunFolder(reported).features], FeatureSettings())
    snapshots = [RunFolder(path) for path in sorted(options.out.glob("after-*"))]
    curve = [curve_point(plain, each, unseen, features, options.nodes) for each in snapshots]
    end = curve[-1]
    seen = Card.read(str(run.draft)).seen or frozenset()
    results = {
        "settings": {
            "target": target,
            "threads": torch.get_num_threads(),
            "requests": len(prompts),
            "max_new_tokens": tokens,
            "idle_seconds": options.idle_seconds,
            "nodes": options.nodes,
            "unseen_answers": len(unseen),
            "unseen_prompts_trained_on": sum(each.fingerprint in seen for each in unseen),
            "steps": last.state.step,
        },
        "curve": curve,
        "all_over_context": round(end["draft"] / end["context"], 3),
        "draft_over_answers": round(end["draft"] / end["answers"], 3),
        "waits": waited,
        "decoded": decoded(ways_of(plain, snapshots[-1]), unseen[: options.timed]),
    }
    print(json.dumps(results, indent=2))
    if options.figure:
        draw(curve, options.nodes, options.figure)


if __name__ == "__main__":
    main()
