"""Each draft's greedy acceptance length on each prepared run, replayed over all its answers."""

import argparse
import json
from pathlib import Path

from blockdraft.config import FeatureSettings
from blockdraft.data.features import Features
from blockdraft.data.shards import Manifest, Samples
from blockdraft.eval.replay import replayed_length
from blockdraft.formats.reading import load_draft
from blockdraft.inference.pair import for_decoding
from blockdraft.target.loading import load_target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafts", nargs="+", required=True)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="that none trained on")
    options = parser.parse_args()

    target = load_target(Manifest.agreed(options.data[0] / "data").origin.target.name, "auto")
    for name in options.drafts:
        draft, lengths = for_decoding(load_draft(name), target), {}
        for run in options.data:
            taps, folders = draft.config.target_layer_ids, [run / "data"]
            features = Features(target, taps, [run / "features"], FeatureSettings())
            answers = (*Samples(folders), *Samples(folders, held_out=True))
            lengths[str(run)] = round(replayed_length(draft, features, answers), 3)
        print(json.dumps({"draft": name, "acceptance_length": lengths}), flush=True)


if __name__ == "__main__":
    main()
