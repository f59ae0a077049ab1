"""Our exports under other projects' own code.

install.sh --dev brings SGLang and speculators. For llama.cpp's converter, name its source folder in
LLAMA_CPP. For vLLM's loader, name the python of its environment in VLLM_PYTHON.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file

from blockdraft.config import DEFAULT_TARGET
from blockdraft.formats.compressed import fused_name
from blockdraft.formats.dflash import Origin, save_draft
from blockdraft.formats.engines import ENGINES
from blockdraft.formats.export import export_draft
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.target.loading import load_target
from tests import tiny

pytestmark = pytest.mark.slow
REFERENCE = Path(sys.prefix, "reference")
SHAPES = {
    "dflash": {"architecture": "dflash", "windows": (8, 8), "is_causal": None},
    "dflash2": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7}},
}


@pytest.fixture
def exported(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    target = load_target(str(tiny.save_target(tmp_path / "target", **sizes)))

    def export(format, shape):
        save_draft(tiny.draft(target, **SHAPES[shape]), Origin(target.identity), tmp_path / shape)
        export_draft(str(tmp_path / shape), format, tmp_path / f"{shape}-{format}")
        return tmp_path / f"{shape}-{format}"

    return export


def load_in(package, folders):
    python, path = sys.executable, {"PYTHONPATH": str(REFERENCE)}
    if package == "vllm":
        python, path = os.environ.get("VLLM_PYTHON") or pytest.skip("no VLLM_PYTHON"), {}
    elif sys.platform != "linux" and package == "sglang":
        pytest.skip("SGLang has wheels for Linux only")
    command = [python, Path(__file__).with_name("loaders.py"), package, *folders]
    subprocess.run(command, check=True, env=os.environ | path)


def assert_held(package, folder):
    """Every tensor of ours is in its place, and the package has no other but the target's."""
    config, _ = read_config(str(folder))
    expected = {
        "target_layer_ids": list(config.target_layer_ids),
        "mask_token_id": config.mask_token_id,
        "rope_theta": config.rope_parameters["rope_theta"],
        "causal": config.causal_layers(),
    }
    if package != "vllm":  # which reads no block size from the config
        expected["block_size"] = config.block_size
    with safe_open(folder / "held.safetensors", "pt") as file:
        assert json.loads(file.metadata()["keys"]) == expected
    fuses = package != "speculators"
    groups, ours = {}, load_file(folder / "model.safetensors")
    for name in sorted(ours, key=lambda name: name.replace("q_proj", "a_proj")):
        module, _, part = name.rpartition(".")
        groups.setdefault(f"{fused_name(module)}.{part}" if fuses else name, []).append(ours[name])
    held = load_file(folder / "held.safetensors")
    targets = ("embed_tokens", "lm_head", "verifier_", "mask_embedding")
    own = {name for name in held if ".attn." not in name}  # vLLM adds scales for its cache
    assert {name for name in own if not name.startswith(targets)} == set(groups)
    for name, parts in groups.items():
        assert torch.equal(held[name].float(), torch.cat([part.float() for part in parts])), name


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_an_engine_loads_every_format_that_the_card_gives_it(engine, exported):
    formats = {engine, *ENGINES[engine].takes} - {"draft"}
    assert {"fp8", "nvfp4"} < formats
    folders = [exported(format, shape) for format in sorted(formats) for shape in SHAPES]
    load_in(engine, folders)
    for folder in folders:
        assert_held(engine, folder)


def test_speculators_loads_ours_and_we_load_what_it_saves(exported):
    folders = [exported("speculators", shape) for shape in SHAPES]
    load_in("speculators", folders)
    for folder in folders:
        assert_held("speculators", folder)
        ours, theirs = load_draft(str(folder)), load_draft(str(folder / "resaved"))
        assert theirs.config == ours.config
        torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="no LLAMA_CPP")
def test_our_gguf_file_equals_that_of_llama_cpps_converter(tmp_path):
    target = load_target(DEFAULT_TARGET)
    draft = tiny.draft(target, windows=(8, None), softcap=9.0, input_embedding_scale=2.0)
    save_draft(draft.bfloat16(), Origin(target.identity), tmp_path / "draft")
    export_draft(str(tmp_path / "draft"), "gguf", tmp_path / "ours")
    command = [sys.executable, Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")]
    command += ["--target-model-dir", Path(hf_hub_download(DEFAULT_TARGET, "config.json")).parent]
    subprocess.run(
        [*command, tmp_path / "draft", "--outtype", "bf16", "--outfile", tmp_path / "theirs"],
        check=True,
    )

    ours, theirs = (gguf.GGUFReader(tmp_path / name) for name in ("ours", "theirs"))
    vocabulary = [f"tokenizer.ggml.{key}" for key in ("model", "tokens", "merges", "mask_token_id")]
    for key in [key for key in theirs.fields if key.startswith("dflash.")] + vocabulary:
        assert ours.fields[key].types == theirs.fields[key].types, key
        assert ours.fields[key].contents() == theirs.fields[key].contents(), key
    for one, other in zip(
        *(sorted(f.tensors, key=lambda t: t.name) for f in (ours, theirs)), strict=True
    ):
        assert (one.name, one.tensor_type) == (other.name, other.tensor_type)
        assert np.array_equal(one.data, other.data)
    imported = load_draft(str(tmp_path / "theirs"))
    torch.testing.assert_close(imported.state_dict(), draft.state_dict(), rtol=0, atol=0)
    assert vars(imported.config) == vars(draft.config) | {"num_target_layers": None}
