"""Three real processes, over which no tensor of a tiny draft divides evenly."""

import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from multiprocessing import get_context

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState

from blockdraft import ranks
from blockdraft.data.domains import Mixture
from blockdraft.run.job import join_ranks
from blockdraft.train.backends import import_deepspeed
from blockdraft.train.compilation import Compilation
from blockdraft.train.launch import Launch
from blockdraft.train.state import Recipe
from tests import tiny

pytestmark = pytest.mark.slow

COUNT = 3
TIMEOUT = timedelta(seconds=120)
LAUNCHES = {
    "fsdp2": Launch("fsdp2"),
    "zero2": Launch("deepspeed", {"stage": 2}),
    # By default it would keep all of so small a draft gathered for the backward.
    "zero3": Launch("deepspeed", {"stage": 3, "stage3_max_reuse_distance": 0}),
}
SAMPLES = [tiny.sample(3, 9 + seed, seed) for seed in range(5)]


def on_ranks(work, folder, *arguments, **options):
    """What rank 0 returns. The processes are forked, which spares them the imports."""
    import_deepspeed(torch.device("cpu"))
    task = partial(work, folder, *arguments, **options)
    with ProcessPoolExecutor(COUNT, get_context("fork")) as pool:
        jobs = [pool.submit(as_rank, rank, task, folder) for rank in range(COUNT)]
        results = [job.result() for job in jobs]
    return results[0]


def as_rank(rank, task, folder):
    torch.set_num_threads(1)
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(COUNT), LOCAL_WORLD_SIZE=str(COUNT))
    store = dist.FileStore(str(folder / "store"), COUNT)
    dist.init_process_group("gloo", rank=rank, world_size=COUNT, store=store, timeout=TIMEOUT)
    with join_ranks() as (accelerator, _):
        return task(accelerator=accelerator)


def trainer_for(folder, launch, dtype=torch.float32, architecture="dflash2", **execution):
    target = tiny.target(tiny.model().to(dtype))
    execution["shape"] = tiny.config(target, architecture)
    recipe = Recipe(len(SAMPLES), 4, 0.01, tiny.VOCABULARY, 0, feature_loss=1.0)
    return tiny.trainer(target, SAMPLES, recipe, folder, micro_batch=1, launch=launch, **execution)


def changes(folder, launch, dtype=torch.float32, **execution):
    """Of the weights, over a few steps."""
    trainer = trainer_for(folder, launch, dtype, **execution)
    weights = trainer.backend.weights
    before = {name: ranks.full_tensor(each.detach()).clone() for name, each in weights.items()}
    for _ in range(4):
        assert trainer.step(Mixture([SAMPLES])).loss is not None
    trainer.validate(SAMPLES)
    after = {name: ranks.full_tensor(each.detach()) for name, each in weights.items()}
    assert {each.dtype for each in after.values()} == {torch.float32}
    return {name: (after[name] - before[name]).numpy() for name in weights}


@pytest.mark.parametrize("backend", ["fsdp2", "zero2"])
def test_uneven_shards_end_with_the_weights_of_one_process(backend, tmp_path):
    ours = on_ranks(changes, tmp_path, LAUNCHES[backend])
    torch.testing.assert_close(ours, changes(tmp_path, Launch()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", LAUNCHES)
def test_a_confidence_head_of_one_row_is_sharded_too(backend, tmp_path):
    ours = on_ranks(changes, tmp_path, LAUNCHES[backend], architecture="dspark")
    assert ours["draft.confidence_head.proj.bias"].any()
    expected = changes(tmp_path, Launch(), architecture="dspark")
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_zero3_gathers_outside_the_compiled_parts(tmp_path, monkeypatch):
    """Each part must be one graph. Dynamo alone decides that, so no code is generated."""
    monkeypatch.setattr(
        "blockdraft.train.trainer.Compilation", partial(Compilation, backend="eager")
    )
    ours = on_ranks(changes, tmp_path, LAUNCHES["zero3"], packed=True, compiled=True)
    torch.testing.assert_close(ours, changes(tmp_path, Launch()), atol=1e-4, rtol=0)


def test_gathers_in_bf16_train_as_one_process_does(tmp_path):
    ours = on_ranks(changes, tmp_path, LAUNCHES["fsdp2"], torch.bfloat16)
    expected = changes(tmp_path, Launch(), torch.bfloat16)
    ours, expected = (
        torch.cat([torch.from_numpy(each).flatten() for each in run.values()])
        for run in (ours, expected)
    )
    assert (ours - expected).norm() < 0.1 * expected.norm()


def gradient_storages(folder, **execution):
    trainer = trainer_for(folder, Launch(), **execution)
    weights = trainer.backend.weights.values()
    seen = []
    for _ in range(2):  # DDP then rebuilds its buckets
        trainer.step(Mixture([SAMPLES]))

    def look(*_):
        seen.append(len({weight.grad.untyped_storage().data_ptr() for weight in weights}))

    trainer.student.register_forward_hook(look)
    trainer.step(Mixture([SAMPLES]))
    return seen


def test_ddp_accumulates_gradients_inside_its_bucket(tmp_path):
    assert on_ranks(gradient_storages, tmp_path) == [1, 1]
