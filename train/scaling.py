"""How peak memory and time grow with the data, and with a prompt's length.

Each figure is one real command in a process of its own, on a tiny random target, so that the data
is what could show. Training makes one pass over the data. Start-up is timed apart and subtracted.
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

GLOBAL_BATCH = 32
WORDS = [first + second * 11 for first in string.ascii_letters for second in "abcd"]


def save_target(folder: Path) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "vocab_size": len(WORDS), "max_position_embeddings": 2**15}
    LlamaForCausalLM(LlamaConfig(**sizes)).save_pretrained(folder)
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def blockdraft(*arguments: object) -> dict[str, float]:
    begun = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "blockdraft", *map(str, arguments)]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"blockdraft {arguments[0]} failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return {"seconds": time.perf_counter() - begun, "peak_mb": usage.ru_maxrss * unit / 1e6}


def prepare_and_train(folder: Path, prompts: int, length: int, batch: int) -> dict[str, Any]:
    data, out, words = folder / "prompts.txt", folder / f"{prompts}x{length}", random.Random(0)
    with data.open("w", encoding="utf-8") as file:
        file.writelines(" ".join(words.choices(WORDS, k=length)) + "\n" for _ in range(prompts))
    common = "--out", out, "--target", folder / "target", "--features", "live"
    limits = "--max-length", 2**15, "--max-new-tokens", 8
    return {
        "prepare": blockdraft("prepare", *common, "--data", data, *limits),
        "train": blockdraft(
            "train", *common, "--global-batch", batch, "--steps", max(2, prompts // batch)
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=2000, help="the smaller of the two counts")
    parser.add_argument("--lengths", type=int, nargs="+", default=[8000, 16000, 32000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with redirect_stdout(sys.stderr):  # saving imports DeepSpeed, which prints
            save_target(folder / "target")
        start = prepare_and_train(folder, 2, 128, 1)
        small, large = (
            prepare_and_train(folder, factor * options.prompts, 128, GLOBAL_BATCH)
            for factor in (1, 10)
        )
        by_length = {n: prepare_and_train(folder, 1, n, 1) for n in options.lengths}
    results = {}
    for stage, base in start.items():
        work = [run[stage]["seconds"] - base["seconds"] for run in (small, large)]
        results[stage] = {
            "start_up": base,
            f"{options.prompts}_prompts": small[stage],
            f"{10 * options.prompts}_prompts": large[stage],
            "memory_ratio": large[stage]["peak_mb"] / small[stage]["peak_mb"],
            "time_ratio": large[stage]["seconds"] / small[stage]["seconds"],
            "time_ratio_without_start_up": work[1] / work[0],
            "mb_over_start_up_by_length": {
                length: run[stage]["peak_mb"] - base["peak_mb"] for length, run in by_length.items()
            },
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
