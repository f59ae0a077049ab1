"""Quantized exports, read back by compressed-tensors itself and by our loop."""

import json
import shutil

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file

from blockdraft import Speculator
from blockdraft.draft.network import Draft
from blockdraft.formats.dflash import Origin, save_draft
from blockdraft.formats.reading import load_draft
from tests import tiny


def export(cli, draft, format, out, status=0):
    return cli("export", "--draft", draft, "--format", format, "--out", out, status=status)


@pytest.fixture
def wide(tmp_path):
    """A draft whose fused matrices differ in size, with a row of zeros."""
    target = tiny.target(tiny.model(hidden_size=64, intermediate_size=128, head_dim=16))
    draft = tiny.draft(target)
    draft.layers[0].self_attn.k_proj.weight *= 30
    draft.layers[0].mlp.up_proj.weight *= 0.1
    draft.layers[1].mlp.down_proj.weight[3] = 0
    save_draft(draft, Origin(target.identity), tmp_path / "draft")
    return tmp_path / "draft"


@pytest.mark.parametrize(("format", "most"), [("fp8", 0.03), ("nvfp4", 0.11)])
def test_compressed_tensors_reads_the_values_that_we_read(format, most, cli, wide, tmp_path):
    assert "weights only" in export(cli, wide, format, tmp_path / "out").out
    ours, source = load_draft(str(tmp_path / "out")), load_draft(str(wide)).state_dict()
    stated = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    config, theirs = QuantizationConfig.model_validate(stated), Draft(ours.config).bfloat16()
    apply_quantization_config(theirs, config, run_compressed=False)
    compressor = ModelCompressor(quantization_config=config)
    compressor.compress_model(theirs)
    tensors = load_file(tmp_path / "out/model.safetensors")
    theirs.load_state_dict({k + ".weight" * k.endswith("codebook"): t for k, t in tensors.items()})
    compressor.decompress_model(theirs)
    for name, weight in ours.state_dict().items():
        assert torch.equal(weight, theirs.state_dict()[name])
        assert torch.dist(weight.float(), source[name]) < most * source[name].norm()
    assert sum(name.endswith("weight_scale") for name in tensors) == 14


def test_nvfp4_is_packed_and_fused_matrices_share_their_scale(cli, wide, tmp_path):
    assert "3.55 times less than in bf16" in export(cli, wide, "nvfp4", tmp_path / "out").out
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert tensors["layers.0.mlp.up_proj.weight_packed"].nbytes == 64 * 64 // 2

    def scales(*names):
        return {float(tensors[f"layers.{name}_proj.weight_global_scale"]) for name in names}

    assert len(scales("0.self_attn.q", "0.self_attn.k", "0.self_attn.v")) == 1
    assert len(scales("0.mlp.gate", "0.mlp.up")) == 1
    assert len(scales("0.self_attn.q", "1.self_attn.q")) == 2


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_an_export_decodes_the_same_tokens_and_still_guesses_them(format, cli, prepared, tmp_path):
    # Recency heads need more than these 32 channels to average out the rounding to 4 bits.
    flags = "--steps", 150, "--block-size", 4, "--global-batch", 8, "--learning-rate", 2e-3
    flags += *tiny.MEMORIZING, "--recency-share", 0
    cli("train", "--out", shutil.copytree(prepared, tmp_path / "run"), *flags)
    drafts = tmp_path / "run/draft", tmp_path / "export"
    export(cli, drafts[0], format, drafts[1])
    prompts = [f"Count to {n}" + "!" * (n % 7) for n in range(8)]
    speculators = (Speculator.from_pretrained(each) for each in drafts)
    whole, packed = (speculator.generate(prompts, 16, chain=True) for speculator in speculators)
    assert [result.tokens for result in whole] == [result.tokens for result in packed]
    passes = [sum(len(result.produced) for result in results) for results in (whole, packed)]
    assert passes[1] < 1.3 * passes[0] < 8 * 15
    cli("eval", "--run", tmp_path / "run", "--draft", drafts[1], "--max-new-tokens", 4)


def test_an_export_replaces_only_an_earlier_export(cli, wide, target_folder, tmp_path):
    for format in ("nvfp4", "fp8"):
        export(cli, wide, format, tmp_path / "out")
    target = shutil.copytree(target_folder, tmp_path / "target")
    for draft, out in ((wide, wide), (wide, target), (tmp_path / "out", tmp_path / "out")):
        assert "would be lost" in export(cli, draft, "fp8", out, status=2).err
    assert "--out" in export(cli, wide, "fp8", wide / "config.json", status=2).err
    assert "--format" in cli("export", "--draft", wide, status=2).err


def test_an_export_that_lost_a_scale_is_refused_by_name(cli, wide, target_folder, tmp_path):
    for format, lost in (("fp8", "weight_scale"), ("nvfp4", "weight_global_scale")):
        export(cli, wide, format, tmp_path / format)
        tensors = load_file(tmp_path / format / "model.safetensors")
        del tensors[f"layers.1.mlp.up_proj.{lost}"]
        save_file(tensors, tmp_path / format / "model.safetensors")
        said = export(cli, tmp_path / format, "fp8", tmp_path / "again", status=2).err
        assert "layers.1.mlp.up_proj" in said
