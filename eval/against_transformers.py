"""Greedy fp32 decoding with a draft, timed beside transformers' `generate` in the same run.

Acceptance is measured on every prompt. Evenly spaced prompts are also timed, one at a time and
with their prefill, and the two decoders take turns to go first. Answers that loop are left out.
"""

import argparse
import json
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

from blockdraft.config import ColumnSettings, Sampling
from blockdraft.console import progress
from blockdraft.eval.acceptance import acceptance, loops
from blockdraft.inference.loop import SPECULATIVE_BATCH, Decoder, Request
from blockdraft.inference.pair import Pair
from blockdraft.pipeline.evaluate import first_turns, read_prompt_files

Generate = Callable[[Request], list[int]]


@dataclass(frozen=True)
class Timed:
    tokens: list[int]
    seconds: float


def ours(decoder: Decoder, request: Request) -> list[int]:
    return decoder.answers([request])[0].tokens


def theirs(model: Any, request: Request) -> list[int]:
    ids = torch.tensor([request.prompt], device=model.device)
    options = {"max_new_tokens": request.max_new_tokens, "do_sample": False}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, ids.shape[1] :].tolist()


def race(decoders: dict[str, Generate], requests: list[Request]) -> list[dict[str, Timed]]:
    for generate in decoders.values():  # a kernel's first call is slow
        generate(Request(requests[0].prompt, 8))
    rounds: list[dict[str, Timed]] = []
    with progress("Timing") as show:
        for number, request in enumerate(requests):
            rounds.append({})
            for name in sorted(decoders, reverse=number % 2 == 1):
                begun = time.perf_counter()
                rounds[-1][name] = Timed(decoders[name](request), time.perf_counter() - begun)
            show((number + 1) / len(requests), f"{number + 1} prompts")
    return rounds


def speeds(rounds: list[dict[str, Timed]]) -> dict[str, Any]:
    clean = [each for each in rounds if not loops(each["transformers"].tokens)]
    rates = {
        name: sum(len(r[name].tokens) for r in clean) / sum(r[name].seconds for r in clean)
        for name in rounds[0]
    }
    return {
        "timed_prompts": len(rounds),
        "identical_answers": sum(
            r["blockdraft"].tokens == r["transformers"].tokens for r in rounds
        ),
        "timed_without_loops": len(clean),
        "tokens_per_second": rates,
        "speedup": rates["blockdraft"] / rates["transformers"],
    }


def accepted(decoder: Decoder, requests: list[Request]) -> dict[str, Any]:
    answers = []
    with progress("Decoding") as show:
        for answer in decoder.decode(requests, SPECULATIVE_BATCH):
            answers.append(answer)
            show(len(answers) / len(requests), f"{len(answers)} prompts")
    clean = [answer for answer in answers if not loops(answer.tokens)]
    return {"looping_answers": len(answers) - len(clean), **acceptance(clean, decoder.block_size)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--prompts", nargs="+", required=True, help="each as [NAME=]FILE")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--timed", type=int, default=24, help="prompts to time in each file")
    parser.add_argument("--limit", type=int, help="use only the first prompts of each file")
    options = parser.parse_args()

    files = read_prompt_files(options.prompts, ColumnSettings(), [])
    pair = Pair.load(options.draft, None, "fp32", None, None)
    decoder, target = pair.decoder(Sampling()), pair.target
    model = transformers.AutoModelForCausalLM.from_pretrained(target.identity.name, dtype="float32")
    decoders: dict[str, Generate] = {
        "blockdraft": partial(ours, decoder),
        "transformers": partial(theirs, model.to(target.device)),
    }
    requests, rounds = {}, {}
    for name, conversations in files.items():
        prompts = first_turns(conversations, pair.chat, target.shape.context_limit, options.limit)
        requests[name] = [Request(prompt, options.max_new_tokens) for prompt in prompts]
        spaced = requests[name][:: max(1, len(prompts) // options.timed)][: options.timed]
        rounds[name] = race(decoders, spaced)
    settings = {
        "target": target.identity.name,
        "max_new_tokens": options.max_new_tokens,
        "device": f"{target.device.type}, {platform.machine()}",
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    domains = {name: accepted(decoder, requests[name]) | speeds(rounds[name]) for name in files}
    overall = speeds([each for name in files for each in rounds[name]])
    print(json.dumps({"settings": settings, "domains": domains, "overall": overall}, indent=2))


if __name__ == "__main__":
    main()
