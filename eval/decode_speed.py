"""Decoding steps on one GPU, for a target of Qwen3-8B's shape with random weights.

A plain step cannot beat reading the weights and the cache once. That limit is given for the
device's stated bandwidth, and for a large sum in the same run. A speculative step verifies a tree
as wide as the block, and drafts again; its time includes growing the tree.
"""

import argparse
import json
from statistics import median

import torch

from blockdraft.config import DraftSettings
from blockdraft.draft.config import derive_config
from blockdraft.draft.network import Draft
from blockdraft.eval.benchmarking import QWEN3_8B, TINY, random_target, seconds
from blockdraft.inference.engine import Engine
from blockdraft.inference.models import for_decoding
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.sequence import Request
from blockdraft.target.loading import default_device

BYTES_PER_SECOND = {"H100 PCIe": 2e12, "H100 NVL": 3.9e12, "H100": 3.35e12, "H200": 4.8e12}
LONGEST_STEP = 16  # tokens, so that the answer outlasts the timing
WARM_STEPS = 4  # the prefill, an eager step, the recording and a replay


def step_seconds(engine: Engine, prompt: list[int], steps: int) -> float:
    sequence = engine.submit(Request(prompt, (WARM_STEPS + steps) * LONGEST_STEP))
    times = [seconds(engine.step) for _ in range(WARM_STEPS + steps)]
    engine.abort(sequence)
    return median(times[WARM_STEPS:])


def read_bandwidth(device: torch.device, count: int) -> float:
    values = torch.ones(count, device=device)
    return values.nbytes / min(seconds(values.sum) for _ in range(10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=1024, help="of the prompt")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--tiny", action="store_true", help="only check that this script runs")
    options = parser.parse_args()
    device = default_device()
    if device.type != "cuda" and not options.tiny:
        print("Skipped: this benchmark needs a GPU.")
        return

    target, layer_weights = random_target(TINY if options.tiny else QWEN3_8B)
    draft = for_decoding(Draft(derive_config(target.shape, DraftSettings(), 0, True)), target)
    prompt = torch.randint(target.shape.vocab_size, (options.length,)).tolist()
    planner = FixedTreePlanner(1 + draft.config.guesses)
    plain = step_seconds(Engine(target), prompt, options.steps)
    engine = Engine(target, DraftProposer(draft, target), planner)
    speculative = step_seconds(engine, prompt, options.steps)

    read = layer_weights * target.dtype.itemsize + target.lm_head_weight.nbytes
    read += options.length * target.probed.bytes_per_token()
    name = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    stated = next((rate for key, rate in BYTES_PER_SECOND.items() if key in name), None)
    measured = read_bandwidth(device, 2**20 if options.tiny else 2**30)
    results = {
        "device": name,
        "bytes_per_step": read,
        "plain_step_seconds": plain,
        "share_of_stated_bandwidth": stated and read / plain / stated,
        "share_of_measured_bandwidth": read / plain / measured,
        "speculative_over_plain": speculative / plain,
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
