"""Targets in the published quantized formats, written by compressed-tensors."""

import json

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from blockdraft.errors import InputError
from blockdraft.target.loading import load_model
from tests import tiny


def calibrate(layer):
    arguments, weight = layer.quantization_scheme.weights, layer.weight.data.float()
    rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    scale = None
    if hasattr(layer, "weight_global_scale"):
        scale = layer.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
    found, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, scale)
    layer.weight_scale.data.copy_(found.view_as(layer.weight_scale))


def publish(folder, preset):
    """Returns the weights as compressed-tensors reads them back."""
    model = tiny.model(intermediate_size=64, eos_token_id=tiny.END).bfloat16()
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if preset == "FP8_BLOCK":
        scheme.weights.block_structure, scheme.input_activations.group_size = [16, 16], 16
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "quantization_scheme")):
        calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.generation_config.eos_token_id = [tiny.END, 7]
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model.state_dict()


def restate(folder, stated, rename):
    """The same checkpoint under another publisher's names."""
    tensors = load_file(folder / "model.safetensors")
    save_file(dict(rename(*item) for item in tensors.items()), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v}))


def assert_loads_as(folder, expected):
    model = load_model(str(folder), torch.float32)
    assert model.generation_config.eos_token_id == [tiny.END, 7]
    for name, weight in model.state_dict().items():  # to one rounding in bf16
        torch.testing.assert_close(weight, expected[name].float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "NVFP4"])
def test_a_compressed_tensors_target_loads_as_that_library_reads_it(preset, tmp_path):
    assert_loads_as(tmp_path, publish(tmp_path, preset))


def test_a_block_scaled_fp8_target_loads_as_transformers_reads_it(tmp_path):
    publish(tmp_path, "FP8_BLOCK")
    stated = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    restate(tmp_path, stated, lambda k, t: (k + "_inv", t.float()) if "scale" in k else (k, t))
    assert_loads_as(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path).state_dict())


@pytest.mark.parametrize("stated", [None, {"quant_method": "modelopt", "quant_algo": "NVFP4"}])
def test_a_modelopt_target_loads(stated, tmp_path):
    def rename(name, tensor):
        if name.endswith("weight_global_scale"):
            return name.replace("global_scale", "scale_2"), 1 / tensor[0]
        return name.removesuffix("_packed").replace("input_global", "input"), tensor

    expected = publish(tmp_path, "NVFP4")
    restate(tmp_path, stated, rename)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_loads_as(tmp_path, expected)
    restate(tmp_path, stated, lambda name, t: (name.replace("input_scale", "pre_quant_scale"), t))
    with pytest.raises(InputError, match="pre_quant_scale"):
        load_model(str(tmp_path), torch.float32)


def test_a_config_under_the_older_name_is_read_and_a_missing_one_refused(tmp_path):
    expected, path = publish(tmp_path, "FP8_DYNAMIC"), tmp_path / "config.json"
    path.write_text(path.read_text().replace("quantization_config", "compression_config"))
    assert_loads_as(tmp_path, expected)
    path.write_text(path.read_text().replace('"intermediate_size": 64', '"intermediate_size": 8'))
    with pytest.raises(InputError, match="another shape"):
        load_model(str(tmp_path), torch.float32)
    publish(tmp_path, "FP8_DYNAMIC")
    restate(tmp_path, None, lambda *each: each)
    with pytest.raises(InputError, match="does not say how it is quantized"):
        load_model(str(tmp_path), torch.float32)


def test_the_experts_of_a_quantized_mixture_are_joined(tmp_path):
    source = tiny.model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    source.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full((1, 1), 1 / 64)
    save_file(tensors, tmp_path / "model.safetensors")
    restate(tmp_path, {"quant_method": "fp8", "weight_block_size": [128, 128]}, lambda *each: each)
    found = load_model(str(tmp_path), torch.float32).state_dict()
    torch.testing.assert_close(found, source.state_dict(), rtol=0.07, atol=1e-4)


@pytest.mark.parametrize("for_packing", [False, True])
def test_a_weight_index_may_name_only_files_within_its_folder(for_packing, tmp_path):
    folder = tiny.save_target(tmp_path / "target")
    outside = (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    (folder / "linked.safetensors").symlink_to(outside)  # as in the hub's cache

    def load(file):
        index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(outside), file)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return load_model(str(folder), torch.float32, for_packing)

    assert load("linked.safetensors").config.hidden_size == 32
    for file in ("../outside.safetensors", str(outside)):
        with pytest.raises(InputError, match=r"model\.safetensors\.index\.json"):
            load(file)


def test_a_draft_trains_against_a_quantized_target(cli, prompts, tmp_path):
    publish(tmp_path / "target", "NVFP4")
    flags = "--target", tmp_path / "target", "--data", prompts, "--max-new-tokens", 6, "--steps", 2
    assert "dequantized" in cli("run", *flags, "--out", tmp_path / "run").err
    assert not json.loads((tmp_path / "run/report.json").read_text())["domains"]["held_out"][
        "differences"
    ]
