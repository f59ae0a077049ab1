"""What a server that learns stores: within its budget, whole after a kill, and never in the way."""

import random
import shutil

import pytest
import torch

from blockdraft.data.domains import Domain
from blockdraft.data.prepare import tally
from blockdraft.data.shards import Manifest
from blockdraft.formats.dflash import Origin
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.serve.learning.recent_features import FeaturesGone, RecentFeatures
from blockdraft.serve.learning.recorder import Recorder
from blockdraft.serve.learning.shard_log import ShardLog
from blockdraft.target.trace import Trace
from tests import tiny

TAPS = (0, 2)
SETTINGS = {"answers": "served", "data": "served", "max_length": 512, "max_new_tokens": 512}


@pytest.fixture(scope="module")
def target():
    return tiny.target()


def opened(folder, target, shard_bytes=1e6, feature_bytes=1e8):
    stored = Domain.find(folder)
    manifest = stored.manifest if stored else Manifest(Origin(target.identity), SETTINGS)
    shards = ShardLog(folder / "data", manifest, shard_bytes)
    features = RecentFeatures(target, TAPS, folder / "features", feature_bytes)
    features.adopt([shards.samples(), shards.samples(held_out=True)])
    return Recorder(shards, features)


def finished(prompt, answer):
    positions = len(prompt) + len(answer) - 1
    features = torch.arange(positions)[:, None].expand(-1, 64).bfloat16()
    top_ids = torch.tensor(answer)[:, None].expand(-1, 8)
    trace = Trace(features, top_ids, torch.zeros(len(answer), 8))
    return Sequence(Request(prompt, len(answer)), 0, answer, traces=[trace])


def random_sequence(seed, longest=40):
    prompt, answer = random.Random(seed).sample(range(2, longest), 2)
    return finished(tiny.ids(prompt, seed).tolist(), tiny.ids(answer, 1000 + seed).tolist())


def store(recorder, sequences):
    for sequence in sequences:
        recorder.store(recorder.taken_from(sequence))


def size_of(folder, pattern):
    return sum(path.stat().st_size for path in folder.glob(pattern))


def all_ids(source):
    return {tuple(each.ids.tolist()) for side in (False, True) for each in source.samples(side)}


def test_the_newest_answers_stay_within_the_budget_over_restarts(tmp_path, target):
    budgets = {"shard_bytes": 20_000, "feature_bytes": 1_200_000}
    restarts = random.Random(0).sample(range(200), 5)
    recorder = opened(tmp_path, target, **budgets)
    sequences = [random_sequence(number) for number in range(200)]
    for number, sequence in enumerate(sequences):
        if number in restarts:
            before = all_ids(recorder.features), all_ids(recorder.shards)
            recorder.close()
            recorder = opened(tmp_path, target, **budgets)
            assert all_ids(recorder.features) == before[0] & before[1]
            assert all_ids(recorder.shards) == before[1]
        store(recorder, [sequence])
        assert size_of(tmp_path, "data/*.arrow") <= budgets["shard_bytes"]
        assert size_of(tmp_path, "features/*") <= budgets["feature_bytes"]
    recorder.close()

    for source in (recorder.shards, recorder.features):
        kept = all_ids(source)
        assert 30 < len(kept) < len(sequences)
        assert kept == {tuple(each.ids) for each in sequences[-len(kept) :]}
    domain = Domain.open(tmp_path)
    domain.manifest.check_shards(domain.folder)
    counted = tally([*domain.samples(), *domain.samples(held_out=True)])
    assert counted.items() <= domain.manifest.counts.items()


def test_a_repeated_answer_is_stored_once_and_a_loop_is_cut(tmp_path, target):
    recorder = opened(tmp_path, target)
    looping = finished([1, 2, 3], [4, 5, 6] * 60)
    store(recorder, [looping, looping])
    recorder.close()
    (sample,) = [*recorder.shards.samples(), *recorder.shards.samples(held_out=True)]
    assert sample.cut
    assert 16 < len(sample.answer) < 40
    (trace,) = recorder.features.get([(sample, torch.arange(2, len(sample.ids) - 1))])
    assert trace.top_ids[:, 0].tolist() == sample.answer
    assert len(trace.features) == len(sample.ids) - 1


def test_an_answer_too_long_for_the_budget_serves_lookup_and_evicts_nothing(
    tmp_path, target, capsys
):
    recorder = opened(tmp_path, target, feature_bytes=1_200_000)
    store(recorder, [random_sequence(0), *[finished([7] * 300, [1, 2, 3])] * 2])
    recorder.close()
    assert (recorder.shards.manifest.cursor, len(all_ids(recorder.features))) == (2, 1)
    assert "--learn-gb" in capsys.readouterr().err


def test_what_a_kill_leaves_between_two_writes_is_taken_up_or_removed(tmp_path, target):
    recorder = opened(tmp_path, target)
    store(recorder, map(random_sequence, range(3)))
    manifest = (tmp_path / "data/manifest.json").read_bytes()
    store(recorder, [random_sequence(3)])
    recorder.close()
    (tmp_path / "data/manifest.json").write_bytes(manifest)  # the shard was written, and this not
    (shard,) = tmp_path.glob("data/*.arrow")
    unlisted = shutil.copy(shard, tmp_path / "data/shard-000000009-0.arrow")
    unnamed = shutil.copy(shard, tmp_path / "features" / f"{'0' * 24}.safetensors")
    (notes := tmp_path / "features/notes.txt").write_text("mine")

    recorder = opened(tmp_path, target)
    recorder.close()
    assert len(all_ids(recorder.shards)) == len(all_ids(recorder.features)) == 4
    assert not unlisted.exists() and not unnamed.exists() and notes.exists()


def test_damaged_features_are_dropped_and_never_computed(tmp_path, target):
    recorder = opened(tmp_path, target)
    store(recorder, [random_sequence(0)])
    recorder.close()
    (entry,) = recorder.features.entries
    entry.path.write_bytes(entry.path.read_bytes()[:-1] + b"x")
    for _ in ("damaged", "missing"):
        with pytest.raises(FeaturesGone):
            recorder.features.get([(entry.sample, torch.tensor([entry.sample.start]))])
    assert not all_ids(recorder.features)


def test_a_write_that_fails_costs_only_its_answer(tmp_path, target, capsys):
    recorder = opened(tmp_path, target)
    (tmp_path / "features").write_text("in the way")
    for seed in range(2):
        recorder.record(random_sequence(seed))
    recorder.close()
    assert capsys.readouterr().err.count("answers cannot be stored") == 1
    assert Domain.open(tmp_path).manifest.cursor == 0
