"""Which requests make the better draft from one repository: `assistant`, or `short`?

Both runs get the same minutes and run side by side, so that they meet the same machine. Their
drafts are compared on another repository, with requests in words that neither trained on.
"""

import argparse
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from blockdraft.config import DEFAULT_MINUTES, ColumnSettings
from blockdraft.eval.benchmarking import machine, run_blockdraft
from blockdraft.run.folder import RunFolder
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.example import Skips
from blockdraft.sources.reading import read_source

TEST_REQUESTS = {
    "edit": RequestStyle(
        templates=(
            "## Code Before:\n```{tag}\n{before}\n```\n## Instruction:\n{message}\n## Code After:",
            "Please update the snippet below. Goal: {message}\n\n```{tag}\n{before}\n```",
            "```{tag} {path}\n{before}\n```\n\nCan you rewrite it? What I want: {message}",
        )
    ),
    "instruction": RequestStyle(
        templates=(
            "Can you give me some {language} that will {task}?",
            "We use {language}. Create a helper named {name} whose job is to {task}.",
            "Task: {task}.\nLanguage: {language}\nSignature: {signature}",
        )
    ),
    "continue": RequestStyle(code_requests="short"),  # worded as the short requests are
}


def write_prompts(repository: Path, style: RequestStyle, path: Path) -> Path:
    found = read_source(str(repository), ColumnSettings(), style, Skips(quiet=True))
    records = [json.dumps({"messages": each.messages}) + "\n" for each in found]
    path.write_text("".join(records), encoding="utf-8")
    return path


def train(kind: str, repository: Path, out: Path, flags: list[str]) -> dict[str, Any]:
    run = RunFolder(out / kind)
    options = "--data", repository, "--code-requests", kind, "--out", run.path
    seconds = run_blockdraft("run", *options, *flags)
    manifest = run.manifest()
    assert manifest is not None
    return {
        "minutes": round(seconds / 60, 2),
        "prompts": manifest.round.size,
        "answers": manifest.counts["prompts"],
        "training_tokens": manifest.counts["training_tokens"],
        "steps": run.recorded("train")["steps"],
    }


def revision(repository: Path) -> str:
    command = "git", "rev-parse", "--short", "HEAD"
    commit = subprocess.check_output(command, cwd=repository, text=True).strip()
    return f"{repository.resolve().name} at {commit}"


def figures(domain: dict[str, Any]) -> dict[str, Any]:
    return {
        "prompts": domain["prompts"],
        "looping_answers": domain["looping_answers"],
        "lookup": domain["lookup"]["acceptance_length"],
        "short": domain["against"]["acceptance_length"],
        "assistant": domain["draft"]["acceptance_length"],
        "ratio": domain["ratio"],
        "ratio_interval": domain["ratio_interval"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `run`.")
    parser.add_argument("--train-on", type=Path, required=True, help="a clone, with its history")
    parser.add_argument("--test-on", type=Path, required=True, help="one of another project")
    parser.add_argument("--sample", type=int, default=150, help="prompts of each kind")
    parser.add_argument("--minutes", default=str(DEFAULT_MINUTES), help="of each run")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    options, flags = parser.parse_known_args()
    flags += ["--minutes", options.minutes]
    out = options.out
    out.mkdir(parents=True)
    results: dict[str, Any] = {
        "machine": machine(),
        "trained_on": revision(options.train_on),
        "tested_on": revision(options.test_on),
    }
    prompts = [
        write_prompts(options.test_on, style, out / f"{name}.jsonl")
        for name, style in TEST_REQUESTS.items()
    ]

    threads = torch.get_num_threads()
    os.environ["OMP_NUM_THREADS"] = str(max(1, threads // 2))
    with ThreadPoolExecutor() as pool:
        runs = {
            kind: pool.submit(train, kind, options.train_on, out, flags)
            for kind in ("assistant", "short")
        }
    results["runs"] = {kind: run.result() for kind, run in runs.items()}

    os.environ["OMP_NUM_THREADS"] = str(threads)
    compared = out / "compared.json"
    drafts = "--draft", out / "assistant/draft", "--against", out / "short/draft"
    selection = "--prompts", *prompts, "--sample", options.sample
    run_blockdraft("compare", *drafts, *selection, "--json", compared)
    domains = json.loads(compared.read_text())["domains"]
    results["domains"] = {name: figures(domain) for name, domain in domains.items()}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
