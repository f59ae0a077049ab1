"""Traffic shifts to a new domain, and the nightly command is repeated on the grown log.

The first day's log has requests about Python's standard library, and the second day adds --new.
The drafts of both days are compared on prompts that neither log holds: requests about other files
of the library, and the files of --prompts.
"""

import argparse
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from blockdraft.config import DEFAULT_MINUTES, ColumnSettings
from blockdraft.eval.benchmarking import machine, run_blockdraft
from blockdraft.run.folder import RunFolder
from blockdraft.sources.code.request_style import STANDARD_LIBRARY, RequestStyle
from blockdraft.sources.example import Conversation, Skips
from blockdraft.sources.reading import read_source

SET_ASIDE_EVERY = 8  # files of the library


def read(source: str | Path) -> list[Conversation]:
    return list(read_source(str(source), ColumnSettings(), RequestStyle(), Skips(quiet=True)))


def append(path: Path, conversations: Iterable[Conversation], app: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        for each in conversations:
            record = {"messages": each.messages, "session_id": each.group, "app": app}
            file.write(json.dumps(record) + "\n")


def night(run: RunFolder, log: Path, flags: list[str]) -> dict[str, Any]:
    seconds = run_blockdraft("run", "--data", log, "--group-by", "app", "--out", run.path, *flags)
    manifest = run.manifest()
    assert manifest is not None
    return {
        "minutes": round(seconds / 60, 2),
        "new_answers": manifest.round_prompts,
        "steps": run.recorded("train")["steps"],
        "verdict": json.loads(run.report.read_text())["verdict"],
    }


def compare(draft: Path, against: Path, out: Path, *flags: object) -> dict[str, Any]:
    run_blockdraft("compare", "--draft", draft, "--against", against, "--json", out, *flags)
    return json.loads(out.read_text())


def gains(domain: dict[str, Any]) -> dict[str, Any]:
    before = domain["against"]["acceptance_length"]
    after = domain["draft"]["acceptance_length"]
    return {
        "prompts": domain["prompts"],
        "lookup": domain["lookup"]["acceptance_length"],
        "before": before,
        "after": after,
        "accepted_guesses_percent": 100 * (after - before) / (before - 1) if before > 1 else None,
        "ratio_interval": domain["ratio_interval"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `run`.")
    parser.add_argument("--new", required=True, help="the second day's prompts")
    parser.add_argument("--prompts", nargs="+", required=True, help="to measure on")
    parser.add_argument("--sample", type=int, default=200, help="prompts of each domain")
    parser.add_argument("--minutes", default=str(DEFAULT_MINUTES), help="of each night")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    options, flags = parser.parse_known_args()
    flags += ["--minutes", options.minutes]
    out = options.out
    out.mkdir(parents=True)

    log = out / "log.jsonl"
    library = out / "library.jsonl"
    requests = read(STANDARD_LIBRARY)
    set_aside = set(sorted({each.group for each in requests})[::SET_ASIDE_EVERY])
    append(library, (each for each in requests if each.group in set_aside), "code")
    append(log, (each for each in requests if each.group not in set_aside), "code")

    run = RunFolder(out / "run")
    nights = [night(run, log, flags)]
    served = shutil.copytree(run.draft, out / "served")
    append(log, read(options.new), "new")
    nights.append(night(run, log, flags))

    prompts = "--prompts", library, *options.prompts, "--sample", options.sample
    compared = compare(run.draft, served, out / "compared.json", *prompts)
    few = "--prompts", options.prompts[0], "--sample", min(50, options.sample)
    results = {
        "machine": machine(),
        "nights": nights,
        "domains": {name: gains(domain) for name, domain in compared["domains"].items()},
        "from_50_prompts": {
            "against_the_first_night": compare(run.draft, served, out / "few.json", *few)[
                "overall"
            ],
            "against_itself": compare(run.draft, run.draft, out / "same.json", *few)["overall"],
        },
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
