"""Which architecture makes the best draft in the same time, from the same answers?

The drafts train side by side on one thread each, so that they meet the same machine. Each is then
replayed over answers that none trained on.
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from blockdraft.config import FeatureSettings
from blockdraft.data.domains import Domain
from blockdraft.data.features import Features
from blockdraft.data.loops import loops
from blockdraft.eval.benchmarking import all_answers, machine, replayed_length, run_blockdraft
from blockdraft.eval.tree_replay import context_of, lattices_along, replay_trees
from blockdraft.formats.reading import load_draft
from blockdraft.inference.models import for_decoding
from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.proposer import DraftProposer
from blockdraft.run.folder import RunFolder
from blockdraft.target.adapter import Target
from blockdraft.target.loading import load_target

FLAGS = {
    "dflash": ("--architecture", "dflash"),
    "dflash2": ("--architecture", "dflash2"),
    "dspark": ("--architecture", "dspark", "--sample-from-anchor", "false"),
    "dspark-from-anchor": ("--architecture", "dspark", "--sample-from-anchor", "true"),
}
TREE_NODES = 8


def measured(run: RunFolder, target: Target, data: Path) -> dict[str, Any]:
    draft = for_decoding(load_draft(str(run.draft)), target)
    caches = [RunFolder(data).features]
    features = Features(target, draft.config.target_layer_ids, caches, FeatureSettings())
    samples = [sample for sample in all_answers(data) if not loops(sample.answer)]
    proposer = DraftProposer(draft, target, use_shortlist=True)
    planner = FixedTreePlanner(TREE_NODES)
    produced = []
    for sample in samples:
        lattices = lattices_along(proposer, sample, context_of(sample, features))
        produced += replay_trees(planner, sample, lattices)
    return {
        "answers": len(samples),
        "chain": replayed_length(draft, features, samples),
        "tree_with_lookup": sum(produced) / len(produced),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `train`.")
    parser.add_argument("--train-on", type=Path, required=True, help="a prepared run")
    parser.add_argument("--test-on", type=Path, nargs="+", required=True, help="others")
    parser.add_argument("--minutes", default="10", help="of training")
    parser.add_argument("--only", nargs="+", choices=FLAGS, default=list(FLAGS))
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    options, flags = parser.parse_known_args()
    flags += ["--data", str(options.train_on), "--minutes", options.minutes]

    runs = {name: RunFolder(options.out / name) for name in options.only}
    os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(len(runs)) as pool:
        jobs = [
            pool.submit(run_blockdraft, "train", "--out", run.path, *FLAGS[name], *flags)
            for name, run in runs.items()
        ]
    for job in jobs:
        job.result()

    target = load_target(Domain.open(options.train_on).manifest.origin.target.name, "auto")
    drafts = {}
    for name, run in runs.items():
        drafts[name] = {"steps": run.recorded("train")["steps"]}
        drafts[name] |= {data.name: measured(run, target, data) for data in options.test_on}
    print(
        json.dumps({"machine": machine(), "minutes": options.minutes, "drafts": drafts}, indent=2)
    )


if __name__ == "__main__":
    main()
