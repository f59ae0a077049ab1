"""Exports of DSpark drafts, reduced vocabularies and own tables."""

import json
from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import load_file

from blockdraft.draft.config import MarkovConfig, SelectorConfig
from blockdraft.errors import InputError
from blockdraft.formats import tables
from blockdraft.formats.dflash import Origin, save_draft
from blockdraft.formats.engines import SGLANG, VLLM, Pairing
from blockdraft.formats.export import export_draft
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.target.loading import load_target
from tests import tiny
from tests.formats.drafts import BONUS_ANCHOR, DSPARK, REDUCED, outputs

DFLASH = {"architecture": "dflash"}
DFLASH2 = {"head": SelectorConfig(rank=8, top_k=4)}
GATED = DSPARK | {"head": MarkovConfig(8, "gated")}
RNN = DSPARK | {"head": MarkovConfig(8, "rnn")}
OWN = {"own_embedding": True, "own_lm_head": True}
SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 0.5}


@pytest.fixture(scope="module")
def target(target_folder):
    return load_target(str(target_folder))


@pytest.fixture
def export(target, tmp_path):
    def run(draft, format, **options):
        save_draft(draft, Origin(target.identity), tmp_path / "draft")
        return export_draft(str(tmp_path / "draft"), format, tmp_path / "out", **options)

    return run


def back(tmp_path):
    return load_draft(str(tmp_path / "out"))


def by_token(draft, target):
    """Its outputs with the rows of a reduced vocabulary in order."""
    found = outputs(draft, target)
    return found | {"logits": found["logits"][..., tables.vocabulary(draft).argsort()]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("formats", "shape"),
    [
        ("vllm sglang speculators gguf", DSPARK),
        ("vllm sglang speculators gguf", BONUS_ANCHOR | {"windows": (5, 5)}),
        ("vllm sglang speculators gguf", DSPARK | {"head": MarkovConfig(8, confidence="hidden")}),
        ("vllm sglang speculators gguf", DSPARK | {"head": MarkovConfig(8, confidence=None)}),
        ("sglang speculators", GATED),
        ("vllm speculators gguf", DSPARK | REDUCED),
        ("vllm speculators gguf", DFLASH | REDUCED),
        ("vllm gguf", DSPARK | OWN),
        ("vllm gguf", DFLASH2 | OWN),
        ("vllm sglang", DFLASH | {"own_lm_head": True, "own_mask": True}),
    ],
)
def test_import_returns_what_was_exported(formats, shape, dtype, target, tmp_path):
    draft = tiny.draft(target, **shape).to(dtype)
    save_draft(draft, Origin(target.identity), tmp_path / "draft")
    for format in formats.split():
        for _ in range(2):  # the second replaces the first
            export_draft(str(tmp_path / "draft"), format, tmp_path / format)
        loaded = load_draft(str(tmp_path / format))
        assert loaded.config == draft.config, format
        torch.testing.assert_close(loaded.state_dict(), draft.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        ("gguf", DSPARK | SCALES),
        ("vllm", DSPARK | SCALES | {"own_mask": True}),
        ("sglang", GATED | SCALES),
        ("speculators", RNN | SCALES),
        ("gguf", DFLASH2 | {"own_mask": True}),
        ("gguf", DSPARK | {"own_mask": True, "own_embedding": True}),
    ],
)
def test_what_an_engine_would_not_read_moves_into_the_weights(
    format, shape, export, target, tmp_path
):
    draft = tiny.draft(target, **shape)
    export(draft, format)
    loaded = back(tmp_path)
    config = loaded.config
    assert (config.input_embedding_scale, config.output_multiplier, config.own_mask) == (
        1,
        1,
        False,
    )
    torch.testing.assert_close(
        outputs(loaded, target), outputs(draft, target), rtol=1e-3, atol=1e-3
    )


def test_speculators_gets_a_reduced_vocabulary_in_order(export, target, tmp_path):
    draft = tiny.draft(target, **DSPARK, **REDUCED)
    draft.d2t = tables.vocabulary(draft).flip(0) - torch.arange(100)
    export(draft, "speculators")
    loaded = back(tmp_path)
    marked = load_file(tmp_path / "out/model.safetensors")["t2d"].nonzero()[:, 0]
    assert torch.equal(tables.vocabulary(loaded), marked)
    torch.testing.assert_close(outputs(loaded, target), by_token(draft, target))


def test_copies_of_the_targets_tables_are_left_out(export, target, tmp_path):
    draft = tiny.draft(target, **DSPARK, **OWN)
    draft.embed_tokens.weight = target.embedding.clone()
    draft.lm_head.weight = target.lm_head_weight.clone()
    export(draft.bfloat16(), "sglang")
    assert not back(tmp_path).frozen_tensors()


@pytest.mark.parametrize(
    ("formats", "shape", "named"),
    [
        ("vllm gguf", GATED, "markov_head_type is gated"),
        ("vllm gguf", RNN, "markov_head_type is rnn"),
        ("speculators", RNN | BONUS_ANCHOR, "rnn head's state"),
        ("vllm sglang speculators gguf", DSPARK | {"softcap": 3.0}, "final_logit_softcapping"),
        ("sglang", DSPARK | REDUCED, "draft_vocab_size"),
        ("sglang", DFLASH | REDUCED, "draft_vocab_size"),
        ("sglang speculators", DFLASH | {"own_embedding": True}, "embed_tokens"),
        ("sglang speculators", DSPARK | {"own_lm_head": True}, "lm_head of its own"),
        ("sglang speculators", DSPARK | {"own_mask": True}, "mask_embedding.pt"),
        ("speculators", DFLASH | {"windows": (3, None), "is_causal": None}, "make all causal"),
    ],
)
def test_what_an_engine_would_misread_is_refused(formats, shape, named, export, target, tmp_path):
    for format in formats.split():
        with pytest.raises(InputError, match=named):
            export(tiny.draft(target, **shape), format)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("shape", "guesses"), [(DSPARK, 4), (BONUS_ANCHOR, 3)])
def test_the_card_gives_each_engine_the_count_of_guesses(shape, guesses, export, target, tmp_path):
    export(tiny.draft(target, **shape), "speculators")
    page = (tmp_path / "out/README.md").read_text()
    assert "# A DSpark draft" in page
    assert f'--spec-method dspark --spec-model "$PWD" --spec-tokens {guesses}\n' in page
    sglang = 'DSPARK --speculative-draft-model-path "$PWD" --speculative-dspark-block-size'
    assert f"{sglang} {guesses}\n" in page
    assert f"--spec-type draft-dspark --spec-draft-n-max {guesses}\n" in page


def test_a_dspark_draft_with_a_scale_that_engines_skip_needs_an_export(target):
    config = tiny.config(target, **DSPARK)

    def is_served(engine, family="llama", **changes):
        return engine.serves("draft", Pairing(replace(config, **changes), "t", None, family))

    assert is_served(VLLM) and is_served(SGLANG) and is_served(VLLM, "gemma4_text")
    assert not is_served(VLLM, output_multiplier=0.5)
    assert not is_served(VLLM, own_mask=True)
    assert not is_served(SGLANG, "gemma4_text")


@pytest.mark.parametrize("shape", [DSPARK, DSPARK | REDUCED, DFLASH | OWN])
def test_a_compact_file_has_the_shortlist_for_its_vocabulary(shape, export, target, tmp_path):
    draft = tiny.draft(target, **shape)
    rows = [1, 5, 9, 70]
    kept = tables.vocabulary(draft)[rows].tolist()
    lacking = set(range(tiny.VOCABULARY)) - set(tables.vocabulary(draft).tolist())
    draft.shortlist = sorted([*kept, *sorted(lacking)[:2]])
    for _ in range(2):
        command = export(draft, "gguf", compact=True).command
    assert command.endswith("--spec-draft-n-max 3 --spec-draft-p-min 0.6")
    stored = {each.name: each for each in gguf.GGUFReader(tmp_path / "out").tensors}
    assert stored["d2t"].data.tolist() == kept
    assert stored["output.weight"].tensor_type.name == "Q8_0"
    expected = outputs(draft, target)["logits"][..., rows]
    found = outputs(back(tmp_path), target)["logits"]
    assert torch.dist(found, expected) < 0.03 * expected.norm()


def test_a_compact_dflash2_file_keeps_its_own_head_whole(export, target, tmp_path):
    draft = tiny.draft(target, **DFLASH2, own_lm_head=True)
    draft.shortlist = [1, 5, 9]
    export(draft, "gguf", compact=True)
    torch.testing.assert_close(back(tmp_path).state_dict(), draft.state_dict(), atol=0.02, rtol=0)


def test_llama_cpp_is_given_no_threshold_without_a_confidence_head(export, target):
    draft = tiny.draft(target, **DSPARK, head=MarkovConfig(8, confidence=None))
    assert export(draft, "gguf", compact=True).command.endswith("--spec-draft-n-max 3")


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_quantization_leaves_heads_and_tables_in_bf16(format, export, target, tmp_path):
    draft = tiny.draft(target, **GATED, **REDUCED, own_mask=True).bfloat16()
    export(draft, format)
    loaded = back(tmp_path)
    assert loaded.config == draft.config
    for name, tensor in draft.state_dict().items():
        if not name.startswith("layers."):
            assert torch.equal(loaded.state_dict()[name], tensor), name
    assert not torch.equal(
        loaded.layers[0].mlp.gate_proj.weight, draft.layers[0].mlp.gate_proj.weight
    )


def test_a_pickled_mask_is_exported_if_allowed_and_only_ours_is_replaced(target, tmp_path):
    source, out = tmp_path / "draft", tmp_path / "out"
    save_draft(tiny.draft(target), Origin(target.identity), source)
    vector = torch.randn(32)
    torch.save(vector, source / "mask_embedding.pt")
    with pytest.raises(InputError, match="--allow-pickle"):
        export_draft(str(source), "sglang", out)
    export_draft(str(source), "sglang", out, allow_pickle=True)
    assert torch.equal(torch.load(out / "mask_embedding.pt")["embedding"], vector)
    assert torch.equal(back(tmp_path).mask_embedding, vector)

    (source / "mask_embedding.pt").unlink()
    export_draft(str(source), "sglang", out)
    assert not (out / "mask_embedding.pt").exists()
    torch.save(vector, out / "mask_embedding.pt")
    with pytest.raises(InputError, match=r"mask_embedding\.pt is not from an earlier export"):
        export_draft(str(source), "sglang", out)


def test_a_speculator_without_its_convention_is_read_by_its_guesses(export, target, tmp_path):
    export(tiny.draft(target, **DSPARK), "speculators")
    path = tmp_path / "out/config.json"
    stored = json.loads(path.read_text())
    del stored["sample_from_anchor"]

    def read(guesses):
        stored["speculators_config"]["proposal_methods"][0]["speculative_tokens"] = guesses
        path.write_text(json.dumps(stored))
        return read_config(str(path.parent))[0].guesses

    assert [read(4), read(3)] == [4, 3]
    with pytest.raises(InputError, match="has no sample_from_anchor"):
        read(2)


def test_an_rnn_head_that_speculators_started_a_slot_early_is_named(
    export, target, tmp_path, capsys
):
    export(tiny.draft(target, **RNN), "speculators")
    path = tmp_path / "out/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sample_from_anchor": False}))
    assert back(tmp_path).config.guesses == 3
    assert "expect less acceptance" in " ".join(capsys.readouterr().err.split())


def test_a_gguf_key_that_changes_the_arithmetic_is_refused(export, target, tmp_path):
    export(tiny.draft(target, **DSPARK), "gguf")
    whole = (tmp_path / "out").read_bytes()
    (tmp_path / "other").write_bytes(
        whole.replace(b"dflash.embedding_scale", b"dflash.attention.scale")
    )
    with pytest.raises(InputError, match=r"dflash\.attention\.scale"):
        read_config(str(tmp_path / "other"))


def test_a_published_draft_with_a_pickle_adapts_and_then_needs_none(
    cli, target, prepared, tmp_path
):
    draft = tiny.draft(target, **DSPARK, **REDUCED)
    save_draft(draft, Origin(target.identity), tmp_path / "published")
    vector = torch.randn(32)
    torch.save({"mask_token_id": 0, "embedding": vector}, tmp_path / "published/mask_embedding.pt")
    exporting = "export", "--format", "gguf", "--out", tmp_path / "out", "--draft"
    training = "train", "--data", prepared, "--steps", 2, "--out", tmp_path / "run", "--init"
    for command in (exporting, training):
        assert "--allow-pickle" in cli(*command, tmp_path / "published", status=2).err
        cli(*command, tmp_path / "published", "--allow-pickle")
    cli(*exporting, tmp_path / "run/draft")
    adapted = back(tmp_path)
    assert torch.equal(adapted.embed_tokens.weight[0], vector)
    assert torch.equal(adapted.d2t, draft.d2t)
    assert not torch.equal(adapted.fc.weight, draft.fc.weight)
