"""Open drafts with other projects' own code, many in one process.

python loaders.py PACKAGE FOLDER ...

For sglang, vllm and speculators it saves what the package then holds as FOLDER/held.safetensors.
speculators also runs the draft on ../inputs.safetensors, and first makes one where a FOLDER holds
only recipe.json. For llama.cpp it writes FOLDER/converted.gguf. The target is in ../target.
"""

import json
import os
import runpy
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
import torch._inductor.compile_fx  # before the stand-ins, which torch would take for Triton
from safetensors.torch import load_file, save_file


class StandIn(MagicMock):
    def __mro_entries__(self, bases):
        return ()  # so that a class may derive from one


class Absent:
    """Stands in for the kernels and servers that a package imports and that are not installed."""

    def __init__(self, package):
        self.package = package

    def find_spec(self, name, path, target=None):
        frames = (f.f_globals["__name__"] for f, _ in traceback.walk_stack(sys._getframe(1)))
        importer = next(each for each in frames if "_bootstrap" not in each)
        is_within = isinstance(sys.modules.get(name.partition(".")[0]), StandIn)
        if is_within or ("." not in name and importer.startswith(self.package)):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return StandIn(name=spec.name, __version__="3.8.0")

    def exec_module(self, module):
        pass


def make_in_speculators(folder):
    """A draft as its trainer begins one, with weights that are moved off their start."""
    from speculators import SpeculatorModel
    from transformers import Qwen3Config

    recipe = json.loads((folder / "recipe.json").read_text())
    decoder = Qwen3Config(**recipe.pop("decoder"))
    if tokens := recipe.pop("tokens", None):
        recipe["d2t"] = torch.tensor(tokens) - torch.arange(len(tokens))
        recipe["t2d"] = torch.isin(torch.arange(decoder.vocab_size), torch.tensor(tokens))
    torch.manual_seed(0)
    model = SpeculatorModel.registry[recipe.pop("kind")].from_training_args(
        decoder, verifier_name_or_path=str(folder.parent / "target"), **recipe
    )
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn(weight.shape)
    model.save_pretrained(folder)


@torch.no_grad()
def run_in_speculators(model, folder):
    """Its forward returns only a loss, so this watches what the loss is computed from."""
    from speculators.models.dflash import core as dflash
    from speculators.models.dspark import core as dspark

    inputs = load_file(folder.parent / "inputs.safetensors")
    ids, features = inputs["ids"], inputs["features"]
    is_anchor = torch.isin(torch.arange(ids.shape[1]), inputs["anchors"])[None].float()
    core = dspark if isinstance(model, dspark.DSparkDraftModel) else dflash
    with patch.object(core, "compute_metrics", return_value=(None, {})) as watched:
        last_states = features[..., : model.hidden_size]
        count = inputs["anchors"].numel()
        model(features, ids, is_anchor, last_states, torch.zeros_like(ids), max_anchors=count)
    logits, _, confidence, *_ = watched.call_args.args
    outputs = {"logits": logits.view(count, model.block_size, -1)}
    if core is dspark and confidence is not None:
        outputs["confidence"] = confidence.view(count, model.block_size)
    save_file(outputs, folder / "outputs.safetensors")


def in_speculators(folder):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    if (folder / "recipe.json").exists():
        make_in_speculators(folder)
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"  # flex attention would compile
    model = SpeculatorModel.from_pretrained(folder, config=config)
    if config.speculators_model_type != "dflash2":
        run_in_speculators(model, folder)
    keys = {
        "block_size": model.block_size,
        "sample_from_anchor": model.config.sample_from_anchor,
        "windows": [
            model.sliding_window if n in model.sliding_window_indices else None
            for n in range(len(model.layers))
        ],
        "target_layer_ids": [tap - 1 for tap in model.target_layer_ids],
        "mask_token_id": model.config.mask_token_id,
        "rope_theta": model.rotary_emb.config.rope_parameters["rope_theta"],
        "causal": [
            n in model.sliding_window_indices and not model.sliding_window_non_causal
            for n in range(len(model.layers))
        ],
    }
    model.save_pretrained(folder / "resaved")
    return model.state_dict(), keys


def in_sglang(folder):
    os.environ["SGLANG_RAGGED_VERIFY_MODE"] = "compact"  # or it builds no confidence head
    sys.modules["sglang.srt.entrypoints.openai.protocol"] = StandIn()  # types of absent servers
    # It registers image processors, for which transformers 5.17 needs torchvision.
    sys.modules["sglang.srt.configs.utils"] = StandIn()
    from sglang.srt.hf_transformers import get_config
    from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
        CompressedTensorsConfig,
    )
    from sglang.srt.models import dflash, dspark
    from sglang.srt.runtime_context import get_context, get_parallel
    from sglang.srt.speculative.dspark_components.dspark_config import parse_dspark_draft_config

    torch.cuda.get_device_capability = lambda *_: (9, 0)  # which picks the quantized layers' kind
    with get_context().override_server_args(), get_parallel().override(tp_size=1, tp_rank=0):
        config = get_config(str(folder), trust_remote_code=False)
        stated = getattr(config, "quantization_config", None)
        quantization = stated and CompressedTensorsConfig.from_config(stated)
        name = config.architectures[0]
        is_dspark = "DSpark" in name
        model = getattr(dspark if is_dspark else dflash, name)(config, quantization)
        model.load_weights(load_file(folder / "model.safetensors").items())
    attentions = [layer.self_attn for layer in model.layers]
    parsed = parse_dspark_draft_config(draft_hf_config=config) if is_dspark else model.draft_config
    held = {name.removeprefix("own_"): weight for name, weight in model.named_parameters()}
    return held, {
        "block_size": model.block_size,
        "sample_from_anchor": is_dspark and model.sample_from_anchor,
        "windows": [each.sliding_window_size + 1 or None for each in attentions],
        "target_layer_ids": parsed.target_layer_ids,
        "mask_token_id": parsed.mask_token_id,
        "rope_theta": attentions[0].rotary_emb.base,
        "causal": [each.attn_type.name == "DECODER" for each in attentions],
    }


def in_vllm(folder):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.quantization.compressed_tensors import schemes
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

    # It has kernels for these weights only on a GPU.
    schemes.compressed_tensors_w8a16_fp8.init_wfp8_a16_linear_kernel = MagicMock()
    schemes.compressed_tensors_w4a4_nvfp4.init_nvfp4_linear_kernel = MagicMock()
    method = "dspark" if "markov_rank" in (folder / "config.json").read_text() else "dflash"
    speculation = {"method": method, "model": str(folder), "num_speculative_tokens": 3}
    options = {"speculative_config": speculation, "enforce_eager": True, "dtype": "float32"}
    config = EngineArgs(str(folder.parent / "target"), **options).create_engine_config()
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{folder}/rank", 0, "gloo")
            distributed.initialize_model_parallel()
        own = config.speculative_config.draft_model_config
        model = initialize_model(config, model_config=own)
        model.load_weights(load_file(folder / "model.safetensors").items())
    # vLLM takes the block size from num_speculative_tokens, and never from the draft's config.
    aux_layers = get_eagle3_aux_layers_from_config(config.speculative_config)
    held = dict(model.model.named_parameters()) | {"lm_head.weight": model.lm_head.weight}
    if model.draft_id_to_target_id is not None:
        held["d2t"] = model.draft_id_to_target_id
    return held, {
        "sample_from_anchor": config.speculative_config.speculator_config.sample_from_anchor,
        "windows": [layer.self_attn.sliding_window for layer in model.model.layers],
        "target_layer_ids": [layer - 1 for layer in aux_layers],
        "mask_token_id": model.model.mask_token_id,
        "rope_theta": model.model.layers[0].self_attn.rotary_emb.base,
        "causal": model.get_draft_attn_causal(),
    }


def convert_in_llama_cpp(folder):
    script = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
    sys.path.insert(0, str(script.parent))
    flags = ["--outfile", folder / "converted.gguf"]
    if folder.name == "target":
        flags += ["--outtype", "f32"]
    else:
        flags += ["--outtype", "bf16", "--target-model-dir", folder.parent / "target"]
    sys.argv = [str(each) for each in (script, folder, *flags)]
    runpy.run_path(str(script), run_name="__main__")


def save_held(package, folder):
    load = {"sglang": in_sglang, "speculators": in_speculators, "vllm": in_vllm}[package]
    held, keys = load(folder)
    held = {name: weight.data.clone() for name, weight in held.items()}
    save_file(held, folder / "held.safetensors", {"keys": json.dumps(keys)})


if __name__ == "__main__":
    package, *folders = sys.argv[1:]
    if package in ("sglang", "speculators"):
        sys.meta_path.append(Absent(package))
    for folder in map(Path, folders):
        if package == "llama.cpp":
            convert_in_llama_cpp(folder)
        else:
            save_held(package, folder)
