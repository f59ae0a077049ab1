"""A stored file with a damaged value is named, or the value passed over. None gives a traceback."""

import json
import shutil
from functools import reduce
from operator import getitem

import pytest

from blockdraft.data.shards import Manifest
from blockdraft.errors import InputError
from blockdraft.formats.dflash import Origin, save_draft
from blockdraft.formats.reading import load_draft
from blockdraft.report.curves import training_curves
from blockdraft.run.folder import RunFolder
from blockdraft.target.identity import Identity
from blockdraft.train.tracking import trim_metrics
from tests import tiny

NAN = float("nan")


def assert_each_is_named(path, damages, read):
    """A damage is a dotted path and its new value."""
    sound = path.read_text()
    read()
    for place, value in damages:
        stored = json.loads(sound)
        *parents, key = (int(each) if each.isdigit() else each for each in place.split("."))
        reduce(getitem, parents, stored)[key] = value
        path.write_text(json.dumps(stored))
        with pytest.raises(InputError, match=f"{path.name} is damaged at .*{key}"):
            read()


def test_a_damaged_manifest_is_named_with_its_key(prepared, tmp_path):
    path = shutil.copy(prepared / "data/manifest.json", tmp_path / "manifest.json")
    damages = [
        *((key, "x") for key in ("cursor", "seconds", "prompts", "minutes", "shards", "rounds")),
        *((key, None) for key in ("settings", "counts", "skipped", "settings.max_length")),
        ("cursor", -1),
        ("seconds", NAN),
        ("shards", []),
        ("shards", [5]),
        ("shards", ["../other.arrow"]),
        ("counts.prompts", "x"),
        ("counts.training_tokens", 10**400),
        ("settings.max_new_tokens", 0),
        ("rounds.0.size", -1),
    ]
    assert_each_is_named(path, damages, lambda: Manifest.load(tmp_path))


def test_a_damaged_record_of_a_run_is_named_with_its_key(trained, tmp_path):
    path = shutil.copy(trained / "run.json", tmp_path / "run.json")
    damages = [
        *((key, 5) for key in ("prepare", "train", "written", "domains", "train.init")),
        ("prepare.data", [5]),
        ("prepare.draft.block_size", "x"),
        ("prepare.draft.architecture", "x"),
        ("written.drafts", None),
    ]
    assert_each_is_named(path, damages, RunFolder(tmp_path).data_entries)


@pytest.fixture
def draft(tmp_path):
    save_draft(tiny.draft(tiny.target()), Origin(Identity("a/b")), tmp_path)
    return tmp_path


def test_a_damaged_draft_config_is_named_with_its_key(draft):
    own = ("block_size", "mask_token_id", "conv_group_size", "selector_top_k", "output_multiplier")
    damages = [
        *((f"dflash_config.{key}", value) for key in own for value in ("x", -1, NAN)),
        ("dflash_config.target_layer_ids", ["x"]),
        ("dflash_config.conv_group_size", 0),
        ("dflash_config.mask_token_id", tiny.VOCABULARY),
        ("hidden_size", -1),
        ("head_dim", 10**400),
        ("num_key_value_heads", 3),
        ("rope_parameters.rope_theta", "x"),
    ]
    assert_each_is_named(draft / "config.json", damages, lambda: load_draft(str(draft)))


def test_a_size_that_no_memory_holds_is_found_not_to_match_the_weights(draft):
    stored = json.loads((draft / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(stored | {"intermediate_size": 2**31 - 1}))
    with pytest.raises(InputError, match="do not match its config"):
        load_draft(str(draft))


def test_damaged_lines_of_the_metrics_are_passed_over(tmp_path):
    sound = {"step": 1, "loss": 2.0, "acceptance_by_position": [0.5]}
    changes = [{"step": value} for value in ("x", None, NAN, 10**400, [1])]
    changes += [{"loss": value, "acceptance_by_position": []} for value in ("x", 1e308, 10**400)]
    changes += [{"acceptance_by_position": value} for value in (5, ["x"], [0.5, 10**400])]
    lines = [json.dumps(sound | each).encode() for each in [{}, *changes]]
    lines += [b"5", b"[]", b"\xff\x00", b"[" * 10**5, b'{"step": ' + b"9" * 5000 + b",", b'{"st']
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b"\n".join(lines))
    expected = {"loss": [[1, 2.0]], "training": [[1, 1.5], *[[1, 1]] * 3]}
    assert training_curves(tmp_path) == expected
    trim_metrics(path, step=1)
    assert training_curves(tmp_path) == expected
