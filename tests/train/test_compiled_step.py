"""The packed and compiled step against the padded and eager one, on real numbers."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.parallel import DistributedDataParallel

from blockdraft import ranks
from blockdraft.data.batches import TOKENS_PER_PASS, Anchored
from blockdraft.data.domains import Mixture
from blockdraft.data.packing import Packer, tokens_of
from blockdraft.data.shards import Sample
from blockdraft.quant.emulation import Emulation
from blockdraft.quant.linear import QuantConfig
from blockdraft.train.compilation import Compilation
from blockdraft.train.dry_run import dry_run
from blockdraft.train.precision import QuantPlan
from blockdraft.train.state import Recipe
from tests import tiny

SAMPLES = [tiny.sample(3 + 9 * n, (2, 30, 5, 60)[n % 4], n) for n in range(6)]


def loss_and_gradients(folder, shape, recipe, **execution):
    target = tiny.target()
    config = tiny.config(target, **shape)
    trainer = tiny.trainer(target, SAMPLES, recipe, folder, shape=config, **execution)
    tiny.shaken(trainer.student)
    totals = trainer.gradients(trainer.draw(Mixture([SAMPLES]), 0))
    return totals, {name: weight.grad for name, weight in trainer.student.named_parameters()}


def assert_same(found, expected):
    torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=1e-4)
    for name, gradient in expected[1].items():
        assert torch.dist(found[1][name], gradient) < 1e-3 * gradient.norm(), name


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"architecture": "dflash"},
        {"windows": (5, None), "is_causal": None},
        {"architecture": "dspark", "windows": (5, 5)},
    ],
)
@pytest.mark.parametrize("context_share", [1.0, 0.3])
def test_packing_changes_neither_loss_nor_gradients(shape, context_share, tmp_path):
    recipe = Recipe(6, 8, 0.01, 100, 0, context_share=context_share, feature_loss=1.0)
    packed = loss_and_gradients(tmp_path, shape, recipe, packed=True, recompute=True)
    assert_same(packed, loss_and_gradients(tmp_path, shape, recipe))


@pytest.mark.slow
def test_inductor_gives_the_loss_and_gradients_of_the_eager_step(tmp_path):
    torch.compiler.reset()
    recipe = Recipe(6, 8, 0.01, 100, 0)
    options = {"micro_batch": 6, "packed": True, "compiled": True}
    compiled = loss_and_gradients(tmp_path, {}, recipe, **options)
    assert_same(compiled, loss_and_gradients(tmp_path, {}, recipe))


@given(
    st.lists(st.integers(3, 20_000), min_size=1, max_size=40), st.integers(1, 5), st.integers(1, 8)
)
def test_ranks_get_equally_many_packs_that_hold_each_sequence_once(lengths, sequences, count):
    samples = [Sample(torch.empty(length, device="meta"), 1) for length in lengths]
    items = [Anchored(each, torch.tensor([len(each.ids) - 2])) for each in samples]
    packer = Packer.of(sequences, 1, 10, max(lengths))
    by_rank = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "count", lambda: count)
        for rank in range(count):
            patch.setattr(ranks, "rank", lambda rank=rank: rank)
            by_rank.append(packer.deal(items))
    packs = [pack for own in by_rank for pack in own]
    assert len({len(own) for own in by_rank}) == 1
    assert sorted(id(item) for pack in packs for item in pack) == sorted(map(id, items))
    for pack in packs:
        assert len(pack) <= sequences
        assert len(pack) <= 1 or tokens_of(pack) <= TOKENS_PER_PASS
        assert packer.shape_for(pack).anchors * 10 % 128 == 0


def noting_graphs(trainer):
    """Compile with a back end that changes nothing. Returns the list that its graphs go to."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    trainer.compilation = Compilation(trainer.student, backend)
    return graphs


def test_ddp_does_not_cut_a_layer_that_is_larger_than_its_buckets(tmp_path):
    recipe = Recipe(6, 8, 0.01, 100, 0)
    trainer = tiny.trainer(tiny.target(), SAMPLES, recipe, tmp_path, packed=True)
    graphs = noting_graphs(trainer)
    batch = trainer.training_batch(trainer.draw(Mixture([SAMPLES]), 0)[:2])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = DistributedDataParallel(trainer.student, bucket_cap_mb=0.001)
        with pytest.MonkeyPatch.context() as patch, trainer.compilation.active():
            patch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1000)
            model(batch)
    finally:
        dist.destroy_process_group()
    assert len(graphs) == 4  # the context, one for both layers, the last norm and the loss


def test_the_dry_run_compiles_the_unquantized_finish_too(prepared, tmp_path):
    samples = tiny.stored_samples(prepared)
    plan = QuantPlan({"fc": QuantConfig(Emulation("fp8"))})
    execution = {"packed": True, "micro_batch": 1, "quantization": plan, "unquantized_finish": 0.5}
    recipe = Recipe(1, 8, 0.01, 100, 0)
    trainer = tiny.trainer(tiny.target(), samples, recipe, tmp_path, steps=2, **execution)
    graphs = noting_graphs(trainer)
    dry_run(trainer, samples)
    assert trainer.quantized["fc"].enabled
    compiled = len(graphs)
    for _ in range(2):
        trainer.step(Mixture([samples]))
    assert not trainer.quantized["fc"].enabled
    assert len(graphs) == compiled
