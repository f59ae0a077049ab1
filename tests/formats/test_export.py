"""Exports for the engines: what comes back, and what is refused."""

import json
import shutil
from itertools import count
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from blockdraft.draft.config import SelectorConfig
from blockdraft.draft.heads import head_scores
from blockdraft.errors import InputError
from blockdraft.formats.dflash import Origin, save_draft
from blockdraft.formats.export import export_draft
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.target.loading import load_target
from tests import tiny

FORMATS = ["vllm", "sglang", "speculators", "gguf"]
NARROW = SelectorConfig(rank=8, top_k=4)  # whose lattice fits a tiny hidden state
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e7,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
SHAPES = {
    "dflash": {"architecture": "dflash"},
    "dflash2": {"head": NARROW},
    "sliding": {"head": NARROW, "windows": (3, 3), "is_causal": None},
    "yarn": {"architecture": "dflash", "rope_parameters": YARN},
}


def saved(folder, target_folder, dtype=torch.float32, **shape):
    target = load_target(str(target_folder))
    draft = tiny.draft(target, **shape).to(dtype)
    draft.shortlist = [1, 5, 9]
    save_draft(draft, Origin(target.identity, "none"), folder / "draft")
    return draft


def export(cli, folder, format, *flags, status=0, draft="draft", out="out"):
    flags = "--draft", folder / draft, "--format", format, "--out", folder / out, *flags
    return cli("export", *flags, status=status)


def edit_config(folder, drop=(), **changes):
    stored = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in stored.items() if k not in drop})
    )


def logits(draft, target_folder):
    """With the selector's scores, on fixed inputs."""
    target, generator = load_target(str(target_folder)), torch.Generator().manual_seed(0)
    features = torch.randn(1, 9, draft.fc.in_features, generator=generator)
    context, anchor = draft.context(features, torch.arange(9)[None]), torch.tensor([[9]])
    states = draft(target.embedding, anchor, anchor, context)
    tokens = torch.arange(20).expand(*states.shape[:3], -1)
    scores = head_scores(draft.head, states, tokens[..., 3:4], tokens)[..., 0, :]
    return draft.config.output_multiplier * states @ target.lm_head_weight[:20].T + scores


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format", FORMATS)
def test_import_returns_what_was_exported(format, shape, dtype, cli, target_folder, tmp_path):
    draft = saved(tmp_path, target_folder, dtype, **SHAPES[shape])
    export(cli, tmp_path, format)
    back = load_draft(str(tmp_path / "out"))
    torch.testing.assert_close(back.state_dict(), draft.state_dict(), rtol=0, atol=0)
    assert back.config.causal_layers() == draft.config.causal_layers()
    assert vars(back.config) | {"is_causal": 0} == vars(draft.config) | {"is_causal": 0}
    assert back.shortlist == draft.shortlist
    origin = read_config(str(tmp_path / "out"))[1]
    assert origin == read_config(str(tmp_path / "draft"))[1]
    assert (origin.target.name, origin.chat_template) == (str(target_folder), "none")


@pytest.mark.parametrize(
    ("format", "family"), [*((f, "llama") for f in FORMATS), ("vllm", "gemma2")]
)
def test_scales_that_an_engine_ignores_move_into_the_weights(format, family, cli, tmp_path):
    target = tiny.save_target(tmp_path / "target", family=family)
    scales = {"input_embedding_scale": 3.0, "output_multiplier": 0.5}
    draft = saved(tmp_path, target, head=NARROW, **scales)
    export(cli, tmp_path, format)
    back = load_draft(str(tmp_path / "out"))
    torch.testing.assert_close(logits(back, target), logits(draft, target), rtol=1e-3, atol=1e-3)
    if format in ("vllm", "sglang"):
        stated = json.loads((tmp_path / "out/config.json").read_text())["dflash_config"]
        assert [stated[key] for key in scales] == [1, 1]


@pytest.mark.parametrize(
    ("format", "family", "shape", "named"),
    [
        ("vllm", "gpt2", {}, "model_type gpt2"),
        ("sglang", "qwen2", {}, "model_type qwen2"),
        ("gguf", "gemma2", {}, "model_type gemma2"),
        ("speculators", "gemma", {}, "needs --format vllm"),
        ("sglang", "llama", {"target_layer_ids": (1, 3)}, "target_layer_ids has the last layer"),
        ("vllm", "llama", {"target_layer_ids": (2, 1)}, "target_layer_ids is not ascending"),
        ("speculators", "llama", {"softcap": 3.0}, "final_logit_softcapping"),
        ("speculators", "llama", {"is_causal": True, "windows": (None, None)}, "is_causal"),
        ("gguf", "llama", {}, "selector_top_k of 16 needs a hidden_size of 272"),
        ("gguf", "llama", {"architecture": "dflash", "attention_bias": True}, "attention_bias"),
        (
            "gguf",
            "llama",
            {"architecture": "dflash", "windows": (3, None), "is_causal": None},
            "is_causal",
        ),
        (
            "gguf",
            "llama",
            {"architecture": "dflash", "rope_parameters": YARN | {"beta_fast": 9}},
            "rope_par",
        ),
    ],
)
def test_what_an_engine_cannot_run_is_refused_by_its_setting(
    format, family, shape, named, cli, tmp_path
):
    saved(tmp_path, tiny.save_target(tmp_path / "target", family=family), **shape)
    assert named in export(cli, tmp_path, format, status=2).err
    assert not (tmp_path / "out").exists()


def test_a_draft_that_names_no_target_needs_the_right_one(cli, target_folder, tmp_path):
    saved(tmp_path, target_folder)
    edit_config(tmp_path / "draft", drop=["blockdraft", "num_target_layers"])
    assert "Give --target" in export(cli, tmp_path, "vllm", status=2).err
    shallow = tiny.save_target(tmp_path / "shallow", num_hidden_layers=2)
    assert (
        "reads the layers [1, 2] of 2"
        in export(cli, tmp_path, "vllm", "--target", shallow, status=2).err
    )
    assert (
        f"vllm serve {target_folder}"
        in export(cli, tmp_path, "vllm", "--target", target_folder).out
    )
    assert read_config(str(tmp_path / "out"))[0].num_target_layers == 4


def test_a_published_speculator_evaluates_and_adapts(cli, trained, prepared, prompts, tmp_path):
    def lengths(draft):
        flags = "--prompts", prompts, "--limit", 3, "--max-new-tokens", 12, "--timed", 0
        cli("eval", "--draft", draft, *flags, "--json", tmp_path / "results.json")
        found = json.loads((tmp_path / "results.json").read_text())["domains"]["counting"]
        return found["acceptance_length"]

    export(cli, tmp_path, "speculators", draft=trained / "draft")
    out = tmp_path / "out"
    layer = json.loads((out / "config.json").read_text())["transformer_layer_config"]
    del layer["num_target_layers"], layer["head_dim"]
    edit_config(out, drop=["blockdraft"], transformer_layer_config=layer | {"model_type": "llama"})
    tensors = load_file(out / "model.safetensors") | {"embed_tokens.weight": torch.zeros(2)}
    save_file(tensors, out / "model.safetensors")
    assert lengths(out) == lengths(trained / "draft") > 1.5
    cli("train", "--init", out, "--data", prepared, "--steps", 1, "--out", tmp_path / "run")
    assert read_config(str(tmp_path / "run/draft"))[0].num_target_layers == 4
    edit_config(out, draft_vocab_size=100)
    assert "draft_vocab_size" in export(cli, tmp_path, "vllm", draft="out", out="b", status=2).err


def test_a_gguf_file_generates_and_adapts(cli, target_folder, prepared, tmp_path):
    saved(tmp_path, target_folder, head=NARROW)
    export(cli, tmp_path, "gguf", out="a.gguf")
    said = [
        cli("generate", "--draft", tmp_path / d, "--max-new-tokens", 8, "--chain", "Hi").out
        for d in ("draft", "a.gguf")
    ]
    assert said[0] == said[1]
    flags = "--data", prepared, "--steps", 1, "--out", tmp_path / "run"
    cli("train", "--init", tmp_path / "a.gguf", *flags)


def test_a_gguf_export_replaces_only_an_earlier_one(cli, target_folder, tmp_path):
    saved(tmp_path, target_folder, head=NARROW)
    for _ in range(2):
        export(cli, tmp_path, "gguf")
    whole = (tmp_path / "out").read_bytes()
    (tmp_path / "other.gguf").write_bytes(whole.replace(b"blockdraft.json", b"somebodyel.json"))
    shutil.copy(tmp_path / "draft/config.json", tmp_path / "notes")
    for draft, out in (("draft", "other.gguf"), ("draft", "notes"), ("out", "out")):
        assert "would be lost" in export(cli, tmp_path, "gguf", draft=draft, out=out, status=2).err
    assert "--out" in export(cli, tmp_path, "gguf", out="draft", status=2).err


@pytest.mark.parametrize("share", [0.001, 0.02, 0.5, 0.99])
def test_a_truncated_gguf_file_is_refused(share, cli, target_folder, tmp_path):
    saved(tmp_path, target_folder, head=NARROW)
    export(cli, tmp_path, "gguf")
    whole = (tmp_path / "out").read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[: int(share * len(whole))])
    assert (
        "cut.gguf is damaged"
        in export(cli, tmp_path, "vllm", draft="cut.gguf", out="b", status=2).err
    )


def contents(path):
    """Every file and folder at or under a path, hidden ones too."""
    found = [path, *path.rglob("*")] if path.exists() else []
    return {each.relative_to(path): each.is_file() and each.read_bytes() for each in found}


@pytest.mark.parametrize("format", ["vllm", "fp8"])
@pytest.mark.parametrize("over_an_export", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("card.json", '{"format_version": 1, "title": "Mine"}'),
        ("card.json", "Mine"),
        ("shortlist.json", '{"tokens": ["mine"]}'),
        ("shortlist.json", '{"tokens": [1], "note": "Mine"}'),
        ("config.json", "Mine"),
        ("config.json", '{"exported_by": "another"}'),
        ("model.safetensors.index.json", "{}"),
    ],
)
def test_a_file_of_the_users_stays(
    name, text, over_an_export, format, cli, target_folder, tmp_path
):
    saved(tmp_path, target_folder)
    (tmp_path / "out").mkdir()
    if over_an_export:
        export(cli, tmp_path, format)
    (tmp_path / "out" / name).write_text(text)
    before = contents(tmp_path / "out")
    assert f"{name} is not from an earlier export" in export(cli, tmp_path, format, status=2).err
    assert contents(tmp_path / "out") == before


def test_a_model_that_began_as_an_export_stays(cli, target_folder, tmp_path):
    saved(tmp_path, target_folder, head=NARROW)
    export(cli, tmp_path, "vllm")
    ours = shutil.ignore_patterns("card.json", "shortlist.json", "README.md")
    shutil.copytree(tmp_path / "out", tmp_path / "tuned", ignore=ours)
    assert "would be lost" in export(cli, tmp_path, "vllm", out="tuned", status=2).err

    writer = gguf.GGUFWriter(tmp_path / "q8.gguf", "dflash")
    writer.add_string("blockdraft.json", "{}")
    kind = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor(
        "fc.weight", gguf.quants.quantize(np.ones((2, 32), "f"), kind), raw_dtype=kind
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert "would be lost" in export(cli, tmp_path, "gguf", out="q8.gguf", status=2).err


@pytest.mark.parametrize("format", ["vllm", "fp8", "gguf"])
def test_a_runs_draft_folder_is_refused_before_it_exists(
    format, cli, target_folder, prepared, tmp_path
):
    saved(tmp_path, target_folder, head=NARROW)
    shutil.copytree(prepared, tmp_path / "run")
    assert "its own draft" in export(cli, tmp_path, format, out="run/draft", status=2).err
    assert not (tmp_path / "run/draft").exists()
    export(cli, tmp_path, format, out="elsewhere/draft")


def test_a_file_in_the_place_of_the_folder_is_refused(cli, target_folder, tmp_path):
    saved(tmp_path, target_folder)
    (tmp_path / "out").write_text("Mine")
    assert "is a file" in export(cli, tmp_path, "vllm", status=2).err
    assert "--out" in export(cli, tmp_path, "vllm", out="out/below", status=2).err
    assert (tmp_path / "out").read_text() == "Mine"


@pytest.mark.parametrize("format", ["vllm", "fp8", "gguf"])
@pytest.mark.parametrize("over_an_export", [False, True])
def test_an_export_killed_at_any_write_never_loads_mixed_and_can_be_repeated(
    format, over_an_export, target_folder, tmp_path, monkeypatch
):
    class Killed(BaseException):
        pass

    def export_until(last_write, out):
        """A killed process cleans nothing up."""
        writes, replace = count(), Path.replace

        def replace_or_die(scratch, path):
            if next(writes) == last_write:
                patch.setattr(shutil, "rmtree", lambda *_, **__: None)
                raise Killed
            return replace(scratch, path)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_die)
            try:
                export_draft(str(tmp_path / "new/draft"), format, out)
            except Killed:
                return False
        return True

    def visible(path):
        return {name: data for name, data in contents(path).items() if ".partial" not in str(name)}

    saved(tmp_path / "old", target_folder, architecture="dflash")
    saved(tmp_path / "new", target_folder, head=NARROW)
    for name in ("old", "new"):
        export_draft(str(tmp_path / name / "draft"), format, tmp_path / name / "export/out")
    for last_write in count():
        folder = tmp_path / str(last_write)
        if over_an_export:
            shutil.copytree(tmp_path / "old/export", folder)
        if export_until(last_write, folder / "out"):
            break
        assert visible(folder) != contents(folder)
        if format == "gguf" and last_write == 1:  # only the copy of its card is yet to come
            assert (folder / "out").read_bytes() == (tmp_path / "new/export/out").read_bytes()
        elif visible(folder) != contents(tmp_path / "old/export"):
            with pytest.raises(InputError, match=r"did not finish|no config.json|not a folder"):
                load_draft(str(folder / "out"))
        export_draft(str(tmp_path / "new/draft"), format, folder / "out")
        assert contents(folder) == contents(tmp_path / "new/export")
    assert last_write == (2 if format == "gguf" else 6)


def test_an_earlier_export_outlives_a_full_disk(cli, target_folder, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    saved(tmp_path, target_folder)
    export(cli, tmp_path, "vllm")
    before = contents(tmp_path / "out")
    monkeypatch.setattr("blockdraft.formats.export.save_file", fail)
    with pytest.raises(OSError, match="No space"):
        export_draft(str(tmp_path / "draft"), "fp8", tmp_path / "out")
    assert contents(tmp_path / "out") == before


def test_a_compact_gguf_file_holds_the_shortlists_head_in_q8(cli, target_folder, tmp_path):
    draft = saved(tmp_path, target_folder, head=NARROW)
    for _ in range(2):  # the second replaces the first
        shown = export(cli, tmp_path, "gguf", "--compact").out
    assert "--spec-draft-n-max 3 --spec-draft-p-min 0.6" in shown
    tensors = {each.name: each for each in gguf.GGUFReader(tmp_path / "out").tensors}
    assert tensors["d2t"].data.tolist() == draft.shortlist
    assert tensors["d2t"].tensor_type.name == "I64"
    assert tensors["fc.weight"].tensor_type.name == "BF16"
    assert tensors["blk.0.attn_q.weight"].tensor_type.name == "Q8_0"
    head = tensors["output.weight"]
    rows = torch.tensor(gguf.quants.dequantize(head.data, head.tensor_type))
    expected = load_target(str(target_folder)).lm_head_weight[draft.shortlist]
    torch.testing.assert_close(rows, expected, atol=0.01, rtol=0)

    back = load_draft(str(tmp_path / "out"))
    torch.testing.assert_close(back.state_dict(), draft.state_dict(), atol=0.02, rtol=0)
    assert back.shortlist == draft.shortlist


def test_compact_says_when_a_draft_has_no_shortlist(cli, target_folder, tmp_path):
    saved(tmp_path, target_folder, head=NARROW)
    (tmp_path / "draft/shortlist.json").unlink()
    assert "no shortlist" in export(cli, tmp_path, "gguf", "--compact").err
    assert "output.weight" not in {each.name for each in gguf.GGUFReader(tmp_path / "out").tensors}


def test_compact_is_refused_for_other_formats(cli, target_folder, tmp_path):
    saved(tmp_path, target_folder)
    assert "--format gguf" in export(cli, tmp_path, "vllm", "--compact", status=2).err
