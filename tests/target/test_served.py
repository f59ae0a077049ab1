"""A target without its layers: the same shape, tables and identity as the whole one."""

import json

import pytest
import torch
from safetensors.torch import load_file

from blockdraft.errors import InputError
from blockdraft.quant.storage import pack_fp8, pack_nvfp4, shared_scale
from blockdraft.target import deferred, stored
from blockdraft.target.identity import Identity
from blockdraft.target.loading import load_model, load_shape
from blockdraft.target.served import ServedTarget
from tests import tiny
from tests.families import FAMILIES, publish, rewrite_tensors


def rewrite_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_is_like_the_whole_target(folder):
    served = ServedTarget(str(folder))
    whole = load_model(str(folder), torch.float32)
    assert served.identity == Identity.of(str(folder), whole)
    assert served.shape == load_shape(str(folder))
    assert served.embedding.equal(whole.get_input_embeddings().weight)
    assert served.lm_head_weight.equal(whole.get_output_embeddings().weight)
    return whole


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_has_its_own_tables_identity_and_first_layer(name, tmp_path):
    publish(FAMILIES[name], tmp_path)
    whole = assert_is_like_the_whole_target(tmp_path)
    ids = tiny.ids(6)
    (first,) = stored.first_layers(str(tmp_path), ids.tolist(), 1)
    expected = whole(input_ids=ids[None], output_hidden_states=True).hidden_states[1][0]
    torch.testing.assert_close(first, expected, atol=1e-4, rtol=1e-4)


def in_blocks(weight):
    """DeepSeek's FP8, with blocks that overhang the weight."""
    scales = 1 + torch.rand(-(-len(weight) // 20), -(-weight.shape[1] // 20))
    return {"weight": weight.to(torch.float8_e4m3fn), "weight_scale_inv": scales}


PACKERS = {
    "rows": pack_fp8,
    "blocks": in_blocks,
    "nvfp4": lambda weight: pack_nvfp4(weight, shared_scale([weight])),
}


@pytest.mark.parametrize("kind", PACKERS)
def test_quantized_experts_give_the_identity_without_being_dequantized(kind, tmp_path, monkeypatch):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 80}
    tiny.save_target(tmp_path, family="qwen3_moe", **experts)

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            parts = PACKERS[kind](tensors.pop(name))
            tensors |= {name.removesuffix("weight") + key: each for key, each in parts.items()}
        return tensors

    rewrite_tensors(tmp_path, quantize)
    stated = {"quant_method": "fp8", "weight_block_size": [20, 20] if kind == "blocks" else None}
    rewrite_config(tmp_path, quantization_config=stated)
    rows = []
    unpack = deferred.unpack

    def counting(parts, block):
        rows.append(len(parts.get("weight", parts.get("weight_packed"))))
        return unpack(parts, block)

    monkeypatch.setattr(deferred, "unpack", counting)
    assert_is_like_the_whole_target(tmp_path)
    assert sum(rows) == 64 * 2 * tiny.SIZES["num_hidden_layers"]  # a row for each sampled value


def test_a_model_without_a_class_has_the_identity_that_it_will_have_with_one(tmp_path):
    known = ServedTarget(str(tiny.save_target(tmp_path)))
    text = json.loads((tmp_path / "config.json").read_text()) | {"model_type": "novel_text"}
    wrapper = {"model_type": "novel", "text_config": text | {"layer_types": ["novel"] * 4}}
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    rewrite_tensors(tmp_path, lambda found: {f"language_model.{k}": v for k, v in found.items()})
    unknown = ServedTarget(str(tmp_path))
    assert (unknown.identity, unknown.shape) == (known.identity, known.shape)
    assert stored.first_layers(str(tmp_path), [1, 2], 1) == []


def test_integer_weights_are_no_obstacle_outside_the_tables(tmp_path):
    tiny.save_target(tmp_path)
    head = load_file(tmp_path / "model.safetensors")["lm_head.weight"]
    rewrite_config(tmp_path, quantization_config={"quant_method": "awq", "bits": 4})

    def as_awq(tensors, part):
        for name in [name for name in tensors if part in name]:
            tensors[name.replace("weight", "qweight")] = tensors.pop(name).view(torch.int32)
        return tensors

    rewrite_tensors(tmp_path, lambda tensors: as_awq(tensors, "_proj"))
    assert ServedTarget(str(tmp_path)).lm_head_weight.equal(head)
    rewrite_tensors(tmp_path, lambda tensors: as_awq(tensors, "lm_head"))
    with pytest.raises(InputError, match=r"lm_head of .* is quantized"):
        ServedTarget(str(tmp_path))


def test_fp8_in_a_layout_that_we_cannot_read_is_not_taken_for_plain_weights(tmp_path):
    tiny.save_target(tmp_path)
    rewrite_config(tmp_path, quantization_config={"quant_method": "fp8"})

    def quantize(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[name.replace("weight", "scale")] = torch.tensor([1 / 64])
        return tensors

    rewrite_tensors(tmp_path, quantize)
    assert ServedTarget(str(tmp_path)).identity.digest
    assert stored.first_layers(str(tmp_path), [1, 2], 1) == []


@pytest.mark.parametrize(
    ("changes", "dropped", "message"),
    [
        ({"hidden_size": None}, None, "gives no hidden_size"),
        ({"vocab_size": 300}, None, r"has the shape \[259, 32\]"),
        ({}, "lm_head.weight", "has no lm_head.weight"),
        ({}, "model.embed_tokens.weight", "has no embed_tokens.weight"),
    ],
)
def test_missing_facts_and_tables_are_named(changes, dropped, message, tmp_path):
    tiny.save_target(tmp_path)
    rewrite_config(tmp_path, model_type="novel", **changes)
    rewrite_tensors(tmp_path, lambda found: {k: v for k, v in found.items() if k != dropped})
    with pytest.raises(InputError, match=message):
        ServedTarget(str(tmp_path))
