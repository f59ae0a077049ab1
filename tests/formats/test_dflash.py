"""The `dflash` package is the reference for the checkpoint and for what it computes."""

import json
import time

import pytest
import torch
from dflash import model as reference
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Qwen3Config

from blockdraft import InputError, Speculator
from blockdraft.formats.dflash import Origin, config_to_json, save_draft
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.inference.sequence import Request
from tests import tiny

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e7,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
SHAPES = {
    "dflash": {"architecture": "dflash"},
    "dflash2": {},
    "sliding": {"windows": (3, None), "is_causal": None},
    "scaled": {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "softcap": 2.0},
    "yarn": {"rope_parameters": YARN},
}


@pytest.fixture(autouse=True)
def cpu_timer(monkeypatch):
    monkeypatch.setattr(reference, "_cuda_time", time.perf_counter)


def load_in_reference(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = getattr(reference, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report[f"{kind}_keys"] for kind in ("missing", "unexpected", "mismatched"))
    return model


def reference_result(draft, model, prompt, count, stop_ids=None):
    inputs = torch.tensor([prompt])
    result = reference.dflash_generate(draft, model, inputs, count, stop_ids, return_stats=True)
    return result.output_ids[0, len(prompt) :].tolist(), result.acceptance_lengths


def assert_loops_agree(ours, theirs, model):
    engine = tiny.engine(tiny.target(model), ours)
    accepted = 0
    for seed in range(4):
        prompt = tiny.ids(7, seed, model.config.vocab_size).tolist()
        (answer,) = engine.generate([Request(prompt, 30)])
        assert (answer.tokens, answer.produced) == reference_result(theirs, model, prompt, 30)
        accepted += sum(answer.produced) - len(answer.produced)
    assert accepted >= 4


def saved(folder, **shape):
    target = tiny.target()
    draft = tiny.draft(target, **shape)
    save_draft(draft, Origin(target.identity), folder)
    return draft


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_reference_loads_a_trained_draft_and_accepts_the_same_tokens(trained, target_folder):
    theirs = load_in_reference(trained / "draft")
    model = AutoModelForCausalLM.from_pretrained(target_folder)
    speculator, longest = Speculator.from_pretrained(trained / "draft"), 0
    for text in ("Count to 1!", "Count to 9!!", "Something new"):
        prompt = speculator._models.encode(text)
        (ours,) = speculator.generate([prompt], max_new_tokens=24, chain=True)
        expected = reference_result(theirs, model, prompt, 24, [tiny.END])
        assert (ours.tokens, ours.produced) == expected
        longest = max(longest, *ours.produced)
    assert longest == 4


@pytest.mark.parametrize("shape", SHAPES)
def test_the_reference_loop_agrees_on_every_shape_that_we_save(shape, tmp_path):
    model = tiny.model(vocab_size=6)
    target = tiny.target(model)
    draft = tiny.draft(target, **SHAPES[shape])
    save_draft(draft, Origin(target.identity), tmp_path)
    assert_loops_agree(draft, load_in_reference(tmp_path), model)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_checkpoint_that_the_reference_saved_loads_in_ours(shape, tmp_path):
    model = tiny.model(vocab_size=6)
    stored = config_to_json(tiny.config(tiny.target(model), **SHAPES[shape]))
    del stored["rope_theta"], stored["rope_scaling"]
    theirs = getattr(reference, stored["architectures"][0])(Qwen3Config(**stored))
    for name, weight in theirs.named_parameters():
        if name.endswith("base_kernel"):  # the reference leaves these as uninitialized memory
            weight.data.zero_()
            weight.data[:, 0] = 1
    tiny.shaken(theirs).eval().save_pretrained(tmp_path)
    assert_loops_agree(load_draft(str(tmp_path)), theirs, model)


def test_codebooks_are_named_as_engines_expect_and_the_target_is_not_stored(tmp_path):
    saved(tmp_path)
    names = set(load_file(tmp_path / "model.safetensors"))
    assert "candidate_selector.successor_codebook" in names
    assert not any("embed" in name or "head" in name for name in names)


@pytest.mark.parametrize(
    "dropped", [{}, {"rope_parameters": None}, {"rope_theta": None, "rope_scaling": None}]
)
def test_a_draft_keeps_its_own_rope_in_either_style_of_config(dropped, tmp_path):
    draft = saved(tmp_path, rope_parameters=YARN)
    edit_config(tmp_path, **dropped)
    loaded, positions = load_draft(str(tmp_path)), torch.tensor([[0, 7, 400]])
    assert loaded.config == draft.config
    features = torch.randn(1, 3, draft.fc.in_features)
    keys = [each.keys_values(each.context(features, positions))[0][0] for each in (draft, loaded)]
    torch.testing.assert_close(*keys)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": None, "rope_theta": None}, "has no rope_theta"),
        ({"sample_from_anchor": True}, "sets sample_from_anchor"),
        ({"rope_is_neox_style": False}, "has rope_is_neox_style False"),
        ({"architectures": ["LlamaForCausalLM"]}, "describes LlamaForCausalLM"),
        ({"dflash_config": {}}, "has no conv_kernel_size"),
        ({"num_hidden_layers": 3}, "is damaged"),
        ({"blockdraft": {"format_version": 2}}, "format version 2"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(changes, message, tmp_path):
    saved(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        read_config(str(tmp_path))


def test_weights_that_do_not_match_their_config_are_refused(tmp_path):
    saved(tmp_path)
    edit_config(tmp_path, intermediate_size=64)
    with pytest.raises(InputError, match=r"do not match.*mlp\.down_proj"):
        load_draft(str(tmp_path))
