"""Our exports under the loaders and models of SGLang, vLLM and speculators.

install.sh --dev brings SGLang and speculators. For vLLM's loader, run .ci/engines, or name the
python of its environment in VLLM_PYTHON.
"""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from blockdraft.draft.config import MarkovConfig
from blockdraft.formats.compressed import fused_name
from blockdraft.formats.dflash import Origin, save_draft
from blockdraft.formats.engines import ENGINES
from blockdraft.formats.export import export_draft
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.target.loading import load_target
from tests import tiny
from tests.formats.drafts import BONUS_ANCHOR, DSPARK, REDUCED, inputs, load_in, outputs

pytestmark = pytest.mark.slow
SHAPES = {
    "dflash": {"architecture": "dflash", "windows": (8, 8), "is_causal": None},
    "dflash2": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7}},
    "dspark": DSPARK,
    "windowed-dflash2": {"windows": (32, 32)},
    "windowed-bonus": BONUS_ANCHOR
    | {"windows": (32, 32), "head": MarkovConfig(16, confidence=None)},
    "hidden-confidence": DSPARK | {"head": MarkovConfig(16, confidence="hidden")},
    "gated": DSPARK | {"head": MarkovConfig(16, "gated")},
    "gated-bonus": BONUS_ANCHOR | {"head": MarkovConfig(16, "gated", "hidden")},
    "rnn": DSPARK | {"head": MarkovConfig(16, "rnn")},
    "reduced-dflash": {"architecture": "dflash"} | REDUCED,
    "reduced-dspark": DSPARK | REDUCED,
    "reduced-bonus": BONUS_ANCHOR | REDUCED,
    "own-head": {"architecture": "dflash", "own_lm_head": True},
    "own-tables": {"own_embedding": True, "own_lm_head": True, "own_mask": True},
    "masked-dspark": DSPARK | {"own_mask": True},
}
WINDOWED = ["windowed-dflash2", "windowed-bonus"]
# Beside the first three shapes, which each engine gets in every format that it takes.
FURTHER = {
    "sglang": {
        "sglang": [*WINDOWED, "hidden-confidence", "gated-bonus", "rnn", "own-head"],
        "speculators": ["dspark", "windowed-bonus", "rnn"],
        "fp8": ["gated"],
    },
    "vllm": {
        "vllm": [*WINDOWED, "hidden-confidence", "own-head", "own-tables", "masked-dspark"],
        "speculators": [*WINDOWED, "reduced-dflash", "reduced-dspark"],
        "nvfp4": ["reduced-dflash", "reduced-bonus"],
    },
}


@pytest.fixture
def target(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    return load_target(str(tiny.save_target(tmp_path / "target", **sizes)))


@pytest.fixture
def exported(target, tmp_path):
    def export(format, shape):
        save_draft(tiny.draft(target, **SHAPES[shape]), Origin(target.identity), tmp_path / shape)
        export_draft(str(tmp_path / shape), format, tmp_path / f"{shape}-{format}")
        return tmp_path / f"{shape}-{format}"

    return export


def assert_held(package, folder):
    """Every tensor of ours is in its place, and the package has no other but the target's."""
    config, _ = read_config(str(folder))
    expected = {
        "target_layer_ids": list(config.target_layer_ids),
        "mask_token_id": config.mask_token_id,
        "rope_theta": config.rope_parameters["rope_theta"],
        "causal": config.causal_layers(),
        "windows": list(config.windows),
        "sample_from_anchor": config.sample_from_anchor,
    }
    if package != "vllm":  # which reads no block size from the config
        expected["block_size"] = config.block_size
    with safe_open(folder / "held.safetensors", "pt") as file:
        assert json.loads(file.metadata()["keys"]) == expected, folder.name
    ours = load_file(folder / "model.safetensors")
    fuses = package != "speculators"
    if fuses:
        ours.pop("t2d", None)
    if config.own_mask:
        ours["mask_embedding"] = load_draft(str(folder)).mask_embedding
    groups = {}
    for name in sorted(ours, key=lambda name: name.replace("q_proj", "a_proj")):
        module, _, part = name.rpartition(".")
        is_fused = fuses and name.startswith("layers.")
        held_name = f"{fused_name(module)}.{part}" if is_fused else name
        groups.setdefault(held_name, []).append(ours[name])
    held = load_file(folder / "held.safetensors")
    targets = ("embed_tokens", "lm_head", "verifier_", "mask_embedding")
    own = {name for name in held if ".attn." not in name}  # vLLM adds scales for its cache
    own = {name for name in own if name in groups or not name.startswith(targets)}
    assert own == set(groups), folder.name
    for name, parts in groups.items():
        whole = torch.cat([part.float() for part in parts])
        is_padded = name.startswith(("embed_tokens", "lm_head", "markov_head.markov_w2"))
        found = held[name][: len(whole)] if is_padded else held[name]
        assert torch.equal(found.float(), whole), (folder.name, name)


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_an_engine_loads_every_format_that_the_card_gives_it(engine, exported):
    formats = {engine, *ENGINES[engine].takes} - {"draft"}
    assert {"fp8", "nvfp4"} < formats
    folders = [exported(format, shape) for format in sorted(formats) for shape in list(SHAPES)[:3]]
    for format, shapes in FURTHER[engine].items():
        folders += [exported(format, shape) for shape in shapes]
    load_in(engine, folders)
    for folder in folders:
        assert_held(engine, folder)


def recipe_folder(target, folder, tokens=None, **recipe):
    """For speculators to make a draft in."""
    shape = target.shape
    decoder = tiny.SIZES | {"hidden_size": shape.hidden_size, "num_hidden_layers": 2}
    recipe = {"kind": "dspark", "block_size": 4, "markov_rank": 16, "mask_token_id": 5} | recipe
    recipe |= {"decoder": decoder, "target_layer_ids": [2, 3], "tokens": tokens}
    recipe["draft_vocab_size"] = len(tokens) if tokens else shape.vocab_size
    folder.mkdir()
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return folder


def assert_same_outputs(draft, target, folder):
    theirs = load_file(folder / "outputs.safetensors")
    guessing = {name: tensor[:, -draft.config.guesses :] for name, tensor in theirs.items()}
    ours = outputs(draft, target)
    assert ours["logits"].std() > 1
    torch.testing.assert_close(
        ours, guessing, rtol=1e-4, atol=1e-4, msg=lambda said: f"{folder.name}: {said}"
    )


def test_speculators_and_we_give_the_same_outputs_on_each_others_drafts(exported, target, tmp_path):
    shapes = [shape for shape in SHAPES if not shape.startswith(("own", "masked"))]
    folders = [exported("speculators", shape) for shape in shapes]
    tokens = list(range(3, tiny.VOCABULARY, 3))
    recipes = [
        {"markov_head_type": kind, "sample_from_anchor": from_anchor}
        for kind in ("vanilla", "gated", "rnn")
        for from_anchor in (True, False)
        if from_anchor or kind != "rnn"
    ]
    recipes += [
        {"tokens": tokens, "markov_head_type": "gated", "confidence_head_with_markov": False},
        {"tokens": tokens, "sample_from_anchor": False, "enable_confidence_head": False},
        {"tokens": tokens, "kind": "dflash"},
    ]
    made = [recipe_folder(target, tmp_path / f"made-{n}", **each) for n, each in enumerate(recipes)]
    save_file(inputs(target), tmp_path / "inputs.safetensors")
    load_in("speculators", folders + made)

    for shape, folder in zip(shapes, folders, strict=True):
        assert_held("speculators", folder)
        ours, theirs = load_draft(str(folder)), load_draft(str(folder / "resaved"))
        assert theirs.config == ours.config
        torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=0, atol=0)
        # It counts a window from the anchor, and we and the engines from each slot.
        if ours.config.architecture != "dflash2" and shape != "dflash":
            assert_same_outputs(load_draft(str(tmp_path / shape)), target, folder)
    for folder in made:
        assert_same_outputs(load_draft(str(folder)), target, folder)
