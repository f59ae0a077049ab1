"""DSpark drafts, reduced vocabularies and own tables, as their publishers store them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from blockdraft.draft.config import MarkovConfig
from blockdraft.errors import InputError
from blockdraft.formats.dflash import Origin, config_from_json, config_to_json, save_draft
from blockdraft.formats.reading import load_draft, read_config
from tests import tiny
from tests.formats.drafts import DSPARK, REDUCED

SHAPES = {
    "dspark": DSPARK,
    "bonus anchor": DSPARK | {"sample_from_anchor": False, "windows": (5, 5)},
    "gated": DSPARK | {"head": MarkovConfig(8, "gated", "hidden")},
    "rnn": DSPARK | {"head": MarkovConfig(8, "rnn", None)},
    "reduced dspark": DSPARK | REDUCED,
    "reduced dflash": {"architecture": "dflash"} | REDUCED,
    "own tables": {"own_embedding": True, "own_lm_head": True, "own_mask": True},
}


def saved(folder, **shape):
    target = tiny.target()
    draft = tiny.draft(target, **shape)
    save_draft(draft, Origin(target.identity), folder)
    return draft


def edit_config(folder, drop=(), **changes):
    stored = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in stored.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def assert_same(loaded, draft):
    assert loaded.config == draft.config
    torch.testing.assert_close(loaded.state_dict(), draft.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_saved_draft_and_a_checkpoints_config_come_back(shape, tmp_path):
    draft = saved(tmp_path, **SHAPES[shape])
    assert_same(load_draft(str(tmp_path)), draft)
    assert (
        config_from_json(json.loads(json.dumps(config_to_json(draft.config))), "") == draft.config
    )


@pytest.mark.parametrize("confidence", [None, "hidden", "hidden+markov"])
def test_tensors_decide_what_a_config_leaves_out(confidence, tmp_path):
    head = MarkovConfig(8, confidence=confidence)
    draft = saved(tmp_path, **DSPARK, **REDUCED, head=head, own_embedding=True)
    unstated = ["blockdraft", "dflash_config", "sample_from_anchor", "markov_head_type"]
    unstated += ["enable_confidence_head", "confidence_head_with_markov"]
    edit_config(tmp_path, drop=[*unstated, "has_embed_tokens", "has_lm_head", "draft_vocab_size"])
    edit_tensors(tmp_path, lambda tensors: {f"model.{name}": t for name, t in tensors.items()})
    assert_same(load_draft(str(tmp_path)), draft)


def test_keys_may_be_nested_or_prefixed(tmp_path):
    draft = saved(tmp_path, **DSPARK, sample_from_anchor=False)
    taps = list(draft.config.target_layer_ids)
    moved = ["markov_rank", "block_size", "mask_token_id", "target_layer_ids", "sample_from_anchor"]
    edit_config(
        tmp_path,
        drop=moved,
        architectures=["DSparkDraftModel"],
        dflash_config={"markov_rank": draft.config.head.rank, "projector_type": "dspark"},
        dspark_block_size=4,
        dspark_noise_token_id=0,
        dspark_target_layer_ids=taps,
        dspark_bonus_anchor=True,
    )
    assert_same(load_draft(str(tmp_path)), draft)


def test_what_a_config_disowns_is_left_out(tmp_path):
    saved(tmp_path, **DSPARK, own_embedding=True, own_lm_head=True)
    edit_config(tmp_path, has_embed_tokens=False, has_lm_head=False, enable_confidence_head=False)
    edit_tensors(tmp_path, lambda all: all | {"d2t": torch.zeros(tiny.VOCABULARY, dtype=int)})
    loaded = load_draft(str(tmp_path))
    assert not loaded.frozen_tensors()
    assert loaded.confidence_head is None


ROPE = {"rope_type": "default", "rope_theta": 1e4}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": ROPE | {"partial_rotary_factor": 0.25}}, "partial_rotary_factor 0.25"),
        ({"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
        ({"rope_scaling": {"partial_rotary_factor": 0.5}}, "0.5 in rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": ROPE | {"rope_dim": 4}}, "rope_dim 4"),
        ({"rope_parameters": YARN | {"attn_factor": 2}}, "attn_factor 2"),
        ({"rope_parameters": {"sliding_attention": ROPE}}, "sliding_attention .* in rope_param"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"add_swa_attention_sink_bias": True}, "add_swa_attention_sink_bias"),
        ({"use_aux_hidden_state": False}, "use_aux_hidden_state"),
        ({"dspark_config": {"attention_modes": ["gqa", "mla"]}}, "attention_modes"),
        ({"dspark_config": {"swa_window_size": 9}}, "swa_window_size"),
        ({"target_hidden_size": 64}, "target_hidden_size"),
        ({"use_sliding_window": False}, "use_sliding_window"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention in layer_types"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, "contradicts eagle_aux"),
        ({"dspark_block_size": 9}, "contradicts dspark_block_size"),
        ({"dspark_config": {"sample_from_anchor": False}}, "sample_from_anchor contradicts"),
        ({"markov_rank": 0}, "markov_rank"),
        ({"markov_rank": -1}, "markov_rank"),
        ({"markov_head_type": "rnn_hidden"}, "markov_head_type rnn_hidden"),
        ({"architectures": ["DSparkDraftModel"], "model_type": "deepseek_v4"}, "Qwen3's layers"),
        ({"draft_vocab_size": 100}, "have no lm_head"),
        ({"draft_vocab_size": 1000}, "draft_vocab_size"),
    ],
)
def test_a_key_that_changes_an_engines_arithmetic_is_refused_by_name(changes, named, tmp_path):
    saved(tmp_path, **DSPARK, windows=(5, 5))
    edit_config(tmp_path, **changes)
    with pytest.raises(InputError, match=named):
        read_config(str(tmp_path))


def test_rope_keys_with_no_effect_reach_no_export(tmp_path):
    draft = saved(tmp_path, rope_parameters=YARN)
    idle = {"partial_rotary_factor": 1.0, "rope_dim": 8, "mrope_section": [2, 1, 1]}
    edit_config(tmp_path, rope_parameters=YARN | idle)
    assert read_config(str(tmp_path))[0] == draft.config


def test_a_checkpoint_that_trained_without_its_partial_rotary_factor_continues_without():
    config = tiny.config(tiny.target(), rope_parameters=ROPE)
    stored = config_to_json(config) | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.25}}
    assert config_from_json(stored, "") == config


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"d2t": torch.full((100,), 200)}, "a token of its own"),
        ({"d2t": -torch.arange(100)}, "a token of its own"),
        ({"d2t": torch.zeros(100)}, "as integers"),
        ({"d2t": torch.zeros(99, dtype=int)}, "do not match its config, starting with d2t"),
        ({"t2d": torch.ones(tiny.VOCABULARY, dtype=bool)}, "different tokens"),
    ],
)
def test_a_broken_mapping_is_refused(changes, named, tmp_path):
    saved(tmp_path, **DSPARK, **REDUCED)
    edit_tensors(tmp_path, lambda tensors: tensors | changes)
    with pytest.raises(InputError, match=named):
        load_draft(str(tmp_path))


def test_a_selector_over_a_reduced_vocabulary_is_refused(tmp_path):
    saved(tmp_path, **REDUCED)
    with pytest.raises(InputError, match="DFlash2 draft with the whole vocabulary"):
        read_config(str(tmp_path))


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_pickled_mask_is_opened_only_if_allowed_and_ours_never(is_bare, tmp_path, monkeypatch):
    saved(tmp_path / "theirs", own_mask=True)
    vector = torch.randn(1, 32)
    state = vector if is_bare else {"mask_token_id": 0, "embedding": vector}
    torch.save(state, tmp_path / "theirs/mask_embedding.pt")
    for read in (read_config, load_draft):
        with pytest.raises(InputError, match=r"mask_embedding\.pt is a pickle.*--allow-pickle"):
            read(str(tmp_path / "theirs"))
    draft = load_draft(str(tmp_path / "theirs"), allow_pickle=True)
    assert torch.equal(draft.mask_embedding, vector[0])

    save_draft(draft, Origin(tiny.target().identity), tmp_path / "ours")
    for_engines = torch.load(tmp_path / "ours/mask_embedding.pt", weights_only=True)
    torch.testing.assert_close(for_engines, {"mask_token_id": 0, "embedding": vector[0]})
    monkeypatch.delattr(torch, "load")
    assert_same(load_draft(str(tmp_path / "ours")), draft)


@pytest.mark.parametrize(
    ("state", "named"),
    [
        ({"mask_token_id": 7, "embedding": torch.zeros(32)}, "another mask_token_id"),
        ({"embedding": torch.zeros(4, 32), "per_position": True}, "per_position"),
        ({"embedding": torch.zeros(31)}, "no embedding of 32 values"),
        ({"embedding": MarkovConfig(1)}, "more than tensors"),
        (b"cut", "is damaged"),
    ],
)
def test_an_allowed_pickle_must_hold_this_drafts_vector(state, named, tmp_path):
    saved(tmp_path)
    if isinstance(state, bytes):
        (tmp_path / "mask_embedding.pt").write_bytes(state)
    else:
        torch.save(state, tmp_path / "mask_embedding.pt")
    with pytest.raises(InputError, match=named):
        load_draft(str(tmp_path), allow_pickle=True)
