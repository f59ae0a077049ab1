"""The quantizers against torchao's, bit for bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.prototype.moe_training.nvfp4_training.hadamard_utils import get_rht_matrix
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

from blockdraft.quant import arithmetic
from blockdraft.quant.arithmetic import E2M1, E4M3, E5M2
from blockdraft.quant.storage import pack_nvfp4

DTYPES = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}


def grid(element):
    """Every value of an element from 0 up."""
    if element == E2M1:
        return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.arange(128, dtype=torch.uint8).view(DTYPES[element]).float()
    return values[values.isfinite()]


def ties(element, block):
    """Each value, midpoint and its neighbours, in blocks whose scale is exactly 1."""
    values = grid(element)
    middles = (values[1:] + values[:-1]) / 2
    near = [middles.nextafter(torch.tensor(side)) for side in (0.0, torch.inf)]
    cases = torch.cat([values, middles, *near])
    matrix = torch.zeros(len(cases), block)
    matrix[:, 0], matrix[:, 1], matrix[:, 2] = element.largest, cases, -cases
    return matrix


@st.composite
def matrices(draw):
    """Of any magnitude, with zeros, whole rows of them, fp32's subnormals and a huge outlier."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    matrix = torch.randn(16, 64) * 10.0 ** draw(st.integers(-20, 20))
    matrix *= (draw(st.sampled_from([0, 1, 5])) * torch.randn(16, 1)).exp()
    matrix[0], matrix[1, ::3], matrix[2], matrix[3, 5] = 0, -0.0, 1e-41, -1e-44
    matrix[4, 7] *= draw(st.sampled_from([1, 1e4, 1e8]))
    return matrix.to(draw(st.sampled_from([torch.float32, torch.bfloat16])))


def assert_same_bits(ours, theirs):
    ours = ours.to(theirs.dtype).reshape(-1)
    assert torch.equal(ours.view(torch.uint8), theirs.reshape(-1).view(torch.uint8))


def check_fp8(matrix, element):
    ours = arithmetic.fp8(matrix, element)
    theirs = hp_tensor_to_float8_dynamic(matrix, DTYPES[element], None)
    assert torch.equal(ours.elements()[:, 0], theirs._data.float())  # already on the grid
    assert_same_bits(ours.elements(), theirs._data)
    assert_same_bits(ours.tensor_scale, theirs._scale.reciprocal())


def check_mxfp8(matrix):
    ours = arithmetic.mxfp8(matrix)
    scales, elements = to_mx(matrix, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    assert torch.equal(ours.elements().flatten(1), elements.float())
    assert_same_bits(ours.elements(), elements)
    assert torch.equal(ours.block_scales[..., 0], scales.float())


def check_nvfp4(matrix):
    ours, scale = arithmetic.nvfp4(matrix), per_tensor_amax_to_scale(matrix.abs().max())
    scales, codes = nvfp4_quantize(matrix, 16, scale)
    assert_same_bits(ours.tensor_scale, scale)
    assert torch.equal(ours.block_scales[..., 0], scales.float())
    assert torch.isin(ours.elements().abs(), grid(E2M1)).all()
    assert_same_bits(pack_nvfp4(matrix, ours.tensor_scale)["weight_packed"], codes)


@given(matrices())
def test_each_quantizer_gives_the_bits_of_torchao(matrix):
    check_fp8(matrix, E4M3)
    check_fp8(matrix, E5M2)
    check_mxfp8(matrix)
    check_nvfp4(matrix)


def test_ties_and_subnormal_elements_round_as_in_torchao():
    check_fp8(ties(E4M3, 16), E4M3)
    check_fp8(ties(E5M2, 16), E5M2)
    check_mxfp8(ties(E4M3, 32))
    check_nvfp4(448 * ties(E2M1, 16))
    check_nvfp4(6 * ties(E4M3, 16).repeat_interleave(16, dim=1))  # ties between block scales


def test_a_tensor_of_zeros_stays_zero():
    """torchao's plain NVFP4 gives NaN here. Its kernels do not, and some weights start at zero."""
    zeros = torch.zeros(16, 32)
    check_fp8(zeros, E4M3)
    check_mxfp8(zeros)
    assert torch.equal(arithmetic.nvfp4(zeros).values(), zeros)


@pytest.mark.parametrize("quantize", [arithmetic.fp8, arithmetic.mxfp8, arithmetic.nvfp4])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_hidden(quantize, value):
    matrix = torch.ones(16, 32)
    matrix[3, 3] = value
    assert not quantize(matrix).values().isfinite().all()


@given(matrices())
def test_square_blocks_quantize_a_matrix_and_its_transpose_alike(matrix):
    square = arithmetic.nvfp4(matrix, square=True)
    assert torch.equal(square.values(), arithmetic.nvfp4(matrix.T, square=True).values().T)
    scales, _ = nvfp4_quantize(matrix, 16, square.tensor_scale)
    assert torch.equal(square.block_scales[5, :, 0], scales.float().amax(dim=0))


def test_stochastic_rounding_is_unbiased_and_nearest_rounding_is_not():
    torch.manual_seed(0)
    values, draws = torch.linspace(-6, 6, 97), 20_000
    rounded = arithmetic.round_to(values.expand(draws, -1), E2M1, stochastic=True)
    assert torch.isin(rounded.abs(), grid(E2M1)).all()
    allowed = 4.5 * rounded.std(dim=0) / draws**0.5  # 0 for a value on the grid
    assert ((rounded.mean(dim=0) - values).abs() <= allowed).all()
    assert ((arithmetic.round_to(values, E2M1) - values).abs() > allowed).sum() > 70


def test_the_hadamard_transform_is_that_of_torchao_and_cancels_in_a_product():
    left, right = torch.randn(2, 8, 32, generator=torch.Generator().manual_seed(0))
    rotation = get_rht_matrix(arithmetic.HADAMARD_SIGNS, "cpu", torch.float32, 16)
    turned = [arithmetic.hadamard(each) for each in (left, right)]
    torch.testing.assert_close(turned[0][:, 16:], left[:, 16:] @ rotation)
    torch.testing.assert_close(turned[0] @ turned[1].T, left @ right.T)
