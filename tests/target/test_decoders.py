"""The fused layers and the packed matmuls, against transformers' own."""

import copy
import platform

import pytest
import torch

from blockdraft.target.adapter import Target
from blockdraft.target.cache import Span
from blockdraft.target.packed import HalfLinear, PackedLinear, packed_linear
from tests import tiny

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"rope_parameters": YARN | {"original_max_position_embeddings": 128}},
    "qwen3": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_layers_give_the_states_and_features_of_generic_ones(family):
    model = tiny.shaken(tiny.model(family, **FAMILIES[family], initializer_range=0.05))
    targets = [Target(copy.deepcopy(model), "tiny", generic=each) for each in (False, True)]
    assert [target.is_fused for target in targets] == [True, False]
    ids, span = tiny.ids(24).view(2, 12), Span.at(0, [0, 0], 12, torch.device("cpu"))
    found = [target(ids, span, None, (0, 2, 3)) for target in targets]
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="packing is for x86")
@pytest.mark.parametrize(
    ("stored", "scale", "kind"),
    [
        (torch.bfloat16, 0.1, HalfLinear),
        (torch.float32, 0.1, PackedLinear),
        (torch.bfloat16, 1e-6, PackedLinear),
        (torch.bfloat16, 1e6, PackedLinear),
    ],
)
def test_weights_are_held_in_16_bits_only_where_that_keeps_fp32s_accuracy(
    stored, scale, kind, monkeypatch
):
    monkeypatch.setenv("BLOCKDRAFT_COMPILE", "0")
    torch.manual_seed(0)
    weight, inputs = (scale * torch.randn(96, 256)).to(stored).float(), torch.randn(2, 5, 256)
    layer, exact = packed_linear(weight), inputs.double() @ weight.double().T
    assert type(layer) is kind
    assert torch.dist(layer(inputs).double(), exact) < 5e-7 * exact.norm()
