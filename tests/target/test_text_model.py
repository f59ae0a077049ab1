"""The text model of a checkpoint, in the forms in which makers store it."""

import json

import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

from blockdraft.errors import InputError
from blockdraft.target.cache import Span
from blockdraft.target.loading import count_weights, load_model, load_target, load_tokenizer
from tests import tiny
from tests.families import FAMILIES, LOCAL_EXPERTS, plain, publish, rewrite_tensors

IDS = tiny.ids(12)[None]


def restate(folder, change):
    stated = json.loads((folder / "config.json").read_text())
    change(stated)
    (folder / "config.json").write_text(json.dumps(stated))


def assert_logits_of(model, folder):
    target = load_target(str(folder))
    hidden, _ = target(IDS, Span.at(0, [0], IDS.shape[1], target.device), None)
    torch.testing.assert_close(target.logits(hidden), model(IDS).logits, atol=2e-3, rtol=1e-3)


def test_a_stored_head_is_used_though_the_wrapper_would_tie_it_by_default(tmp_path):
    """As in Mistral Small 3.1, whose config does not say."""
    model = publish(FAMILIES["mistral3, mistral"], tmp_path)
    restate(tmp_path, lambda stated: stated.pop("tie_word_embeddings"))
    assert_logits_of(model, tmp_path)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4, shared keys"])
def test_a_wrapper_needs_no_encoder_and_keeps_none(name, tmp_path):
    model = publish(FAMILIES[name], tmp_path)
    digest = load_target(str(tmp_path)).identity.digest
    text_weights = model.model.language_model.num_parameters()  # the head is tied
    assert load_model(str(tmp_path), "auto").num_parameters() == text_weights
    assert count_weights(str(tmp_path)) == text_weights

    rewrite_tensors(tmp_path, lambda found: {k: t for k, t in found.items() if "language" in k})
    assert load_target(str(tmp_path)).identity.digest == digest
    rewrite_tensors(tmp_path, lambda found: {k: t for k, t in found.items() if "o_proj" not in k})
    with pytest.raises(InputError, match=r"lacks the weight .*o_proj"):
        load_target(str(tmp_path))


def test_gemma_3_keeps_the_encoder_that_its_stored_digests_cover(tmp_path):
    model = publish(FAMILIES["gemma3, multimodal"], tmp_path)
    assert load_model(str(tmp_path), "auto").num_parameters() == model.num_parameters()


@pytest.mark.parametrize("name", ["mistral3, ministral3", "kimi_vl", "minimax_m2"])
def test_fp8_weights_are_dequantized_under_their_published_names(name, tmp_path):
    def in_fp8(tensors):
        for key in [key for key, each in tensors.items() if ".layers." in key and each.ndim == 2]:
            if not key.endswith(".gate.weight"):
                tensors[key] = (tensors[key] * 64).to(torch.float8_e4m3fn)
                tensors[f"{key}_scale_inv"] = torch.tensor(1 / 64)
                tensors[key.replace(".weight", ".activation_scale")] = torch.tensor(1.0)
        return tensors

    model = publish(FAMILIES[name], tmp_path)
    rewrite_tensors(tmp_path, in_fp8)
    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    restate(tmp_path, lambda stated: stated.update(quantization_config=fp8))
    found = load_model(str(tmp_path), torch.float32).get_decoder().state_dict()
    torch.testing.assert_close(found, model.get_decoder().state_dict(), rtol=0.07, atol=1e-4)


def test_gpt_oss_runs_from_its_mxfp4_experts(tmp_path, caplog):
    def in_mxfp4(tensors):
        for key in [key for key in tensors if ".experts." in key and key.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(key).shape
            groups = experts, outputs, inputs // 32
            tensors[f"{key}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.full(groups, 123, dtype=torch.uint8)
        return tensors

    publish(plain("", "gpt_oss", LOCAL_EXPERTS | {"intermediate_size": 32}), tmp_path)
    rewrite_tensors(tmp_path, in_mxfp4)
    restate(tmp_path, lambda stated: stated.update(quantization_config={"quant_method": "mxfp4"}))
    asked = Mxfp4Config(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=asked)
    assert_logits_of(model.float(), tmp_path)
    assert "triton" not in caplog.text.lower()  # transformers did not look for kernels


def test_kimi_k25_runs_from_its_int4_experts(tmp_path):
    def experts(tensors):
        return [key for key in tensors if ".experts." in key]

    def rounded(tensors):
        return tensors | {
            key: (tensors[key] * 8).round().clamp(-8, 7) / 8 for key in experts(tensors)
        }

    def in_int4(tensors):
        for key in experts(tensors):
            weight = tensors.pop(key)
            tensors[f"{key}_packed"] = pack_to_int32((weight * 8).to(torch.int8), 4)
            tensors[f"{key}_scale"] = torch.full((len(weight), weight.shape[1] // 16), 1 / 8)
            tensors[f"{key}_shape"] = torch.tensor(weight.shape)
        return tensors

    publish(FAMILIES["kimi_k25"], tmp_path)
    rewrite_tensors(tmp_path, rounded)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path)
    rewrite_tensors(tmp_path, in_int4)
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 16}
    int4 = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [
            "lm_head",
            "re:.*self_attn.*",
            "re:.*shared_experts.*",
            r"re:.*mlp\.(gate|up|down)_proj.*",
            "re:.*vision_tower.*",
            "re:.*mm_projector.*",
        ],
    }
    restate(tmp_path, lambda stated: stated["text_config"].update(quantization_config=int4))
    assert_logits_of(model, tmp_path)


def test_a_tokenizer_that_is_code_is_refused_with_the_way_out(tmp_path):
    """As Kimi's is."""
    publish(FAMILIES["kimi_vl"], tmp_path)
    stated = {
        "auto_map": {"AutoTokenizer": ["tokenization_moonshot.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(stated))
    (tmp_path / "tiktoken.model").write_text("IQ== 0\n")
    assert load_tokenizer(str(tmp_path))("Hi")["input_ids"] == tiny.tokenizer()("Hi")["input_ids"]
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"never run\. .*tokenizer\.json"):
        load_tokenizer(str(tmp_path))
