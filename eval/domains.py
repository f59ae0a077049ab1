"""Each draft's greedy acceptance length on each prepared run, replayed over all its answers."""

import argparse
import json
from pathlib import Path

from blockdraft.config import FeatureSettings
from blockdraft.data.domains import Domain
from blockdraft.data.features import Features
from blockdraft.eval.benchmarking import all_answers, replayed_length
from blockdraft.formats.reading import load_draft
from blockdraft.inference.models import for_decoding
from blockdraft.run.folder import RunFolder
from blockdraft.target.loading import load_target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafts", nargs="+", required=True)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="that none trained on")
    options = parser.parse_args()

    target = load_target(Domain.open(options.data[0]).manifest.origin.target.name, "auto")
    results: dict[str, dict[str, float]] = {}
    for name in options.drafts:
        draft = for_decoding(load_draft(name), target)
        results[name] = {}
        for run in options.data:
            caches = [RunFolder(run).features]
            features = Features(target, draft.config.target_layer_ids, caches, FeatureSettings())
            results[name][str(run)] = round(replayed_length(draft, features, all_answers(run)), 3)
    print(json.dumps({"acceptance_length": results}, indent=2))


if __name__ == "__main__":
    main()
