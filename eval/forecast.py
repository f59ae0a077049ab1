"""`forecast` against real decoding with transformers' prompt lookup, and its time on a large log.

The target answers each file's prompts under prompt lookup, and its passes are counted. Those
answers become a log for `forecast`. The large log repeats them in sessions of up to six turns.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import torch

from blockdraft.config import CPU_DEFAULTS, DEFAULT_TARGET, ColumnSettings, Selection
from blockdraft.eval.benchmarking import machine, run_blockdraft
from blockdraft.eval.lookup import LONGEST_NGRAM
from blockdraft.eval.prompts import Prompts
from blockdraft.target.chat import Chat, Message
from blockdraft.target.loading import load_model, load_tokenizer

GUESSES = CPU_DEFAULTS.block_size - 1
TURNS = (1, 1, 2, 6)


class Passes:
    """A streamer for `generate`, which hands it the prompt and then each pass's tokens."""

    def __init__(self) -> None:
        self.counts: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.counts.append(tokens.numel())

    def end(self) -> None:
        """Nothing is buffered."""


def decode(model: Any, prompt: list[int], max_new_tokens: int) -> tuple[list[int], list[int]]:
    """The answer, and the tokens of each pass after the prefill."""
    ids = torch.tensor([prompt])
    passes = Passes()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        prompt_lookup_num_tokens=GUESSES,
        max_matching_ngram_size=LONGEST_NGRAM,
        streamer=passes,
    )
    return output[0, len(prompt) :].tolist(), passes.counts[2:]


def record(history: list[Message], answer: str, is_cut: bool, app: str) -> dict[str, Any]:
    choice = {"message": {"content": answer}, "finish_reason": "length" if is_cut else "stop"}
    return {"request": {"messages": history}, "response": {"choices": [choice]}, "app": app}


def with_history(records: list[dict[str, Any]], choose: random.Random) -> dict[str, Any]:
    *earlier, last = choose.choices(records, k=choose.choice(TURNS))
    messages = []
    for each in earlier:
        answer = each["response"]["choices"][0]["message"] | {"role": "assistant"}
        messages += [*each["request"]["messages"], answer]
    return last | {"request": {"messages": messages + last["request"]["messages"]}}


def forecast(target: str, log: Path) -> tuple[dict[str, Any], float]:
    """Its results, and the seconds of the whole process."""
    out = log.with_suffix(".json")
    flags = "--target", target, "--data", log, "--group-by", "app", "--json", out
    seconds = run_blockdraft("forecast", "--block-size", 1 + GUESSES, *flags)
    return json.loads(out.read_text()), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--prompts", nargs="+", required=True)
    parser.add_argument("--limit", type=int, default=24, help="prompts of each file")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--records", type=int, default=200_000, help="of the large log")
    options = parser.parse_args()

    chat = Chat(load_tokenizer(options.target))
    model = load_model(options.target, torch.float32)
    records = []
    decoded = {}
    for name, examples in Prompts.read(
        Selection(prompts=options.prompts), ColumnSettings()
    ).files.items():
        produced = []
        for example in examples[: options.limit]:
            answer, passes = decode(model, chat.prompt_ids(example.history), options.max_new_tokens)
            is_cut = answer[-1] != chat.tokenizer.eos_token_id
            records.append(record(example.history, chat.text(answer), is_cut, name))
            produced += passes
        decoded[name] = sum(produced) / len(produced)

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.jsonl"
        log.write_text("".join(json.dumps(each) + "\n" for each in records))
        found, _ = forecast(options.target, log)
        choose = random.Random(0)
        with log.open("w") as file:
            for _ in range(options.records):
                file.write(json.dumps(with_history(records, choose)) + "\n")
        large, seconds = forecast(options.target, log)
        megabytes = log.stat().st_size / 1e6

    domains = {}
    for name, real in decoded.items():
        own = found["domains"][name]["lookup"]["acceptance_length"]
        domains[name] = {"decoded": real, "forecast": own, "percent_off": 100 * abs(own / real - 1)}
    timing = {"records": large["overall"]["prompts"], "megabytes": megabytes, "seconds": seconds}
    print(json.dumps({"machine": machine(), "domains": domains, "large_log": timing}, indent=2))


if __name__ == "__main__":
    main()
