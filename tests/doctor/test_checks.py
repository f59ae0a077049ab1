"""Each check passes on the real path, and notices a fault that is put into it.

A GPU's checks run here on the CPU, with the stand-ins for its flash kernel and its graphs.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

from blockdraft.doctor import plan
from blockdraft.doctor.checks import decoding, formats, target, training
from blockdraft.doctor.findings import Group, Site
from blockdraft.doctor.runner import run_checks
from blockdraft.draft import masks, network
from blockdraft.inference import survivors
from blockdraft.quant import arithmetic, kernels
from blockdraft.target import attention
from blockdraft.target.compiled import decoder
from blockdraft.train import orthogonalize
from tests.doctor import faults
from tests.inference.recording import Graph, stand_in

TARGET = {"width": 64, "rows": 3, "length": 40}
FP8 = {"library": "torchao", "format": "fp8", "rows": 64, "width": 128, "compiled": False}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr("blockdraft.doctor.checks.measuring.ROUNDS", 1)
    return Site("cpu", "float32", str(tmp_path), str(tmp_path / "lock"))


@pytest.fixture
def notices(site, monkeypatch):
    def run(check, owner, name, broken):
        """`broken` gets the real function before its own arguments."""
        sound = check(site)
        assert sound.status == "ok", sound
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **named: broken(real, *args, **named))
        assert check(site).status == "wrong"

    return run


def test_a_row_cache_that_loses_late_keys_is_wrong(notices):
    def blocked(real, shared, window, chunk):
        mask = real(shared, window, chunk)
        mask[..., 30:31] = True  # beyond the test that a target gets at loading
        return mask

    notices(partial(target.row_cache, **TARGET), attention.Pass, "_blocked", blocked)


def test_cpp_kernels_that_see_too_few_keys_are_wrong(notices):
    if target.kernels() is None:
        pytest.skip("needs the C++ kernels")
    check = partial(target.cpp_kernels, **TARGET)
    notices(check, decoder, "describe", lambda real, layer, window: real(layer, 32))


def test_flash_attention_with_too_low_a_bound_is_wrong(notices, monkeypatch):
    monkeypatch.setattr(target, "flash_error", lambda device: 0.0)  # here the kernel's reference

    def bounded(real, starts, counts, most_keys):
        return real(starts, counts, 32)

    notices(partial(target.flat_cache, **TARGET), attention, "one_query_each", bounded)


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_graphs_that_replay_nothing_are_wrong(temperature, notices, monkeypatch):
    monkeypatch.setenv("BLOCKDRAFT_COMPILE", "0")  # the stand-in cannot record C++ kernels
    monkeypatch.setattr(decoding, "NEW_TOKENS", 4)
    check = partial(decoding.graphs, width=64, layers=2, temperature=temperature)
    with stand_in(monkeypatch):
        notices(check, Graph, "replay", lambda real, graph: None)


@pytest.mark.parametrize("graphed", [False, True])
def test_sampling_that_ignores_its_filters_is_wrong(graphed, notices, monkeypatch):
    monkeypatch.setattr(decoding, "QWEN3_VOCABULARY", 5000)

    def unfiltered(real, logits, keys, sampling, may_sync):
        return real(logits, keys, replace(sampling, top_p=1, top_k=0, min_p=0), may_sync)

    with stand_in(monkeypatch):
        check = partial(decoding.sampling, rows=32, graphed=graphed)
        notices(check, survivors, "sample", unfiltered)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_sparse_mask_that_shows_the_anchors_own_features_is_wrong(notices):
    def leaky(real, ranges, keys):
        return real(ranges._replace(context_stop=ranges.context_stop + 1), keys)

    check = partial(training.block_sparse, heads=8, dim=16, anchors=2, length=64, backward=False)
    notices(check, training, "sparse_mask", leaky)


def test_attention_with_a_wrong_backward_alone_is_wrong(notices, monkeypatch):
    monkeypatch.setattr(training, "sparse_mask", masks.dense_mask)  # a CPU has no other backward

    def halved(real, queries, keys, values, mask):
        return real(queries, (keys + keys.detach()) / 2, values, mask)

    check = partial(training.block_sparse, heads=8, dim=16, anchors=2, length=64, backward=True)
    notices(check, training, "attend", halved)


def test_a_pack_whose_sequences_see_each_other_is_wrong(notices):
    def leaky(real, *arguments):
        ranges = real(*arguments)
        return ranges._replace(context_start=torch.zeros_like(ranges.context_start))

    check = partial(training.step, width=64, anchors=2, length=32, compiled=False, timed=True)
    notices(check, network, "visible_ranges", leaky)


def test_a_muon_that_damps_otherwise_on_a_gpu_is_wrong(notices):
    def damped(real, gram, damping, kind):
        return real(gram, damping * (1 if kind is orthogonalize.Kernels.LAPACK else 3), kind)

    notices(partial(training.muon, width=64), orthogonalize, "damped_inverse", damped)


@pytest.mark.parametrize("format", plan.FORMATS)
def test_an_emulation_that_rounds_otherwise_is_wrong(format, notices):
    def stochastic(real, values, element, stochastic=False):
        return real(values, element, True)

    notices(partial(formats.emulation, format=format), arithmetic, "round_to", stochastic)


def test_a_kernel_that_does_not_quantize_is_wrong(notices):
    def in_bf16(real, *arguments):
        return replace(real(*arguments), function=torch.nn.functional.linear)

    notices(partial(formats.kernel, **FP8), formats, "load_kernel", in_bf16)


@pytest.mark.parametrize(("cuda", "status"), [("12.8", "skipped"), ("13.0", "failed")])
def test_a_kernel_that_cannot_load_fails_unless_the_install_rules_it_out(
    cuda, status, site, monkeypatch
):
    def from_torchao(format, compiled):
        raise OSError("libcudart.so.13 is missing")

    monkeypatch.setattr(kernels, "from_torchao", from_torchao)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    finding = formats.kernel(site, **FP8 | {"format": "mxfp8"})
    assert finding.status == status
    assert finding.reason.endswith("libcudart.so.13 is missing.")
    assert ("CUDA 13" in finding.fix) == (status == "skipped")


@pytest.mark.slow
def test_back_ends_train_as_one_process_unless_ranks_keep_their_gradients():
    sizes = {"width": 64, "anchors": 1, "length": 16}
    checks = [*plan.backends(**sizes), faults.check("unreduced_backend", **sizes)]
    checks[-1].arguments["name"] = "ddp"
    found = run_checks([Group(checks, processes=2)], "cpu", "float32")
    expected = dict.fromkeys(plan.BACKENDS, "ok") | {"unreduced_backend": "wrong"}
    assert {name: each.status for name, each in found.items()} == expected, found
