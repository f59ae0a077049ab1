"""Time `blockdraft run` as a whole process, and gather what it made. Other flags go to it."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from blockdraft.data.domains import Domain
from blockdraft.eval.benchmarking import machine
from blockdraft.eval.results import read_results
from blockdraft.run.folder import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("runs/default"), help="a new folder")
    options, flags = parser.parse_known_args()
    if options.out.exists():
        parser.error(f"{options.out} exists, and would only be continued. Name another --out.")

    command = [sys.executable, "-m", "blockdraft", "run", "--out", str(options.out), *flags]
    begun = time.monotonic()
    with subprocess.Popen(command, stdout=sys.__stderr__) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - begun
    if status:
        raise SystemExit("The run failed.")

    folder = RunFolder(options.out)
    manifest = Domain.open(folder.path).manifest
    report = read_results(folder.report)
    (validation,) = report["validation"].values()
    results = {
        "machine": machine(),
        "flags": flags,
        "minutes": round(seconds / 60, 2),
        "peak_memory_gb": round(
            usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, 2
        ),
        "answers": manifest.counts["prompts"],
        "training_tokens": manifest.counts["training_tokens"],
        "preparing_minutes": round(manifest.seconds / 60, 2),
        "steps": report["settings"]["steps"],
        "validation_acceptance_length": validation["after"],
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
