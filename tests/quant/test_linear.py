import pytest
import torch
from torch import nn
from torch.nn.functional import linear

from blockdraft.quant.emulation import Emulation
from blockdraft.quant.health import OverflowStatistics, products, watching
from blockdraft.quant.linear import QuantConfig, QuantizedLinear
from blockdraft.quant.storage import as_stored
from blockdraft.train.alarms import Alarms


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(found, exact):
    return float(torch.dist(found, exact).detach() / exact.detach().norm())


@pytest.mark.parametrize(("format", "most"), [("fp8", 0.05), ("mxfp8", 0.05), ("nvfp4", 0.2)])
def test_a_layer_is_quantized_in_training_and_exact_in_validation(format, most):
    source, inputs = nn.Linear(72, 40), torch.randn(3, 7, 72)
    layer = QuantizedLinear(source, QuantConfig(Emulation(format)))
    assert most / 3 < error(layer(inputs), source(inputs)) < most
    with torch.no_grad():
        assert torch.equal(layer(inputs), source(inputs))


def test_stochastic_rounding_lets_a_small_gradient_through_on_average():
    inputs, weight, gradient = torch.ones(32, 32), torch.eye(32), torch.full((32, 32), 0.02)
    gradient[:, ::16] = 1

    def mean(emulation):
        return torch.stack([products(emulation, inputs, weight, gradient)[1] for _ in range(50)])

    assert mean(Emulation("nvfp4"))[..., 1:16].mean() == pytest.approx(0.02, rel=0.1)
    assert not mean(Emulation("nvfp4", stochastic=False))[..., 1:16].any()


def test_the_hadamard_transform_changes_only_the_weights_gradient():
    operands = torch.randn(3, 64, 64)
    on, off = (products(Emulation("nvfp4", True, turn, False), *operands) for turn in (True, False))
    assert [torch.equal(*pair) for pair in zip(on, off, strict=True)] == [True, True, False]
    assert error(on[2], products(linear, *operands)[2]) < 0.2


def test_levelling_keeps_one_huge_token_from_flushing_the_others():
    source, inputs = nn.Linear(64, 32, bias=False), torch.randn(32, 64)
    inputs[0] *= 1e6
    inputs[1] = 0
    errors = [
        error(QuantizedLinear(source, config)(inputs)[1:], source(inputs)[1:])
        for config in (QuantConfig(Emulation("fp8"), levelled=each) for each in (True, False))
    ]
    assert errors[0] < 0.05 < 0.5 < errors[1]


def test_the_mixed_recipe_sees_stored_weights_and_trains_the_unrounded_ones():
    source, inputs = nn.Linear(64, 32, bias=False), torch.randn(32, 64)
    layer = QuantizedLinear(source, QuantConfig(Emulation("fp8"), stored_as_nvfp4=True))
    outputs = layer(inputs)
    assert torch.equal(outputs, Emulation("fp8")(inputs, as_stored(source.weight)))
    outputs.sum().backward()
    assert error(source.weight.grad, inputs.sum(dim=0).expand(32, -1)) < 0.05


def test_overflow_statistics_count_what_is_lost_and_a_warning_names_the_layer():
    layers = {"fc": QuantizedLinear(nn.Linear(16, 8), QuantConfig(Emulation("nvfp4")))}
    inputs = torch.full((4, 16), 0.01)
    inputs[:, 0] = torch.tensor([448, 448, 448, 17.0 - 0.01]) * 6  # the last scale rounds to 16
    with watching(layers, statistics := OverflowStatistics(layers, torch.device("cpu"))):
        layers["fc"](inputs).sum().backward()
    shares = statistics.shares()
    assert shares["fc/input/flushed"] == 60 / 64
    assert shares["fc/input/saturated"] == pytest.approx(1 / 64, abs=1e-5)
    assert shares["fc/gradient/flushed"] == shares["fc/gradient/saturated"] == 0
    alarms = Alarms()
    (warning,) = alarms.warnings(1.0, shares)
    assert "94% of the input values of fc are flushed" in warning
    assert not alarms.warnings(1.0, shares)


def test_what_a_sound_nvfp4_run_loses_raises_no_warning():
    health = {"down_proj/input/flushed": 0.63, "down_proj/weight/saturated": 0.04}
    assert not Alarms().warnings(1.0, health)
