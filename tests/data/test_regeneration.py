"""Chunks that overlap, as on a GPU."""

import pytest
import torch
import torch.distributed as dist

from blockdraft.data.shards import Manifest
from blockdraft.inference.engine import Engine
from blockdraft.target.adapter import Target
from blockdraft.target.cache import FlatCache
from tests import tiny
from tests.run.test_prepare import contents

FLAGS = "--max-new-tokens", 8, "--temperature", 0.8, "--batch-size", 2


@pytest.fixture
def prepare(cli, target_folder, prompts, monkeypatch):
    monkeypatch.setattr("blockdraft.inference.admission.FEWEST_SLOTS", 1)

    def run(out, flat, *flags, status=0):
        monkeypatch.setattr("blockdraft.target.flash.has_kernel", lambda device, dtype: flat)
        where = "--target", target_folder, "--data", prompts, "--out", out
        return cli("prepare", *where, *FLAGS, *flags, status=status)

    return run


def test_work_on_later_chunks_is_no_loss_to_an_interruption_and_changes_no_sample(
    prepare, tmp_path, monkeypatch
):
    prepare(tmp_path / "rows", False)
    submitted = []
    submit = Engine.submit
    save = Manifest.save

    def noted(engine, request):
        submitted.append(engine)
        return submit(engine, request)

    def interrupted(manifest, folder):
        save(manifest, folder)
        raise OSError("The disk is gone.")

    monkeypatch.setattr(Engine, "submit", noted)
    with monkeypatch.context() as patch:
        patch.setattr(Manifest, "save", interrupted)
        prepare(tmp_path / "flat", True, status=1)
    assert len(submitted) == 24
    assert len(contents(tmp_path / "flat")) == 6

    prepare(tmp_path / "flat", True)
    assert len(submitted) == 24 + 18
    assert contents(tmp_path / "flat") == contents(tmp_path / "rows")
    names = [{path.name for path in tmp_path.glob(f"{run}/features/*")} for run in ("flat", "rows")]
    assert names[0] == names[1]
    assert len(names[0]) == 24
    for engine in set(submitted):  # training would follow in this process
        assert isinstance(engine.runner.cache, FlatCache)
        assert (engine.runner.cache.nbytes(), engine.has_work) == (0, False)


def test_on_a_gpu_the_cache_takes_only_what_is_free_and_within_the_limit(monkeypatch):
    target = tiny.target()
    target.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (30_000, 80_000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 16_000)
    assert target.free_bytes() == 30_000
    target.memory_limit = 40_000.0
    assert target.free_bytes() == 24_000


def test_the_cache_of_a_sharded_target_leaves_room_to_gather_its_layers(monkeypatch):
    model = tiny.model()
    layer_bytes = sum(weight.nbytes for weight in model.model.layers[0].parameters())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        target = Target(model, "tiny", sharded=True)
    finally:
        dist.destroy_process_group()
    target.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**6, 10**7))
    assert target.free_bytes() == 10**6 - 3 * layer_bytes
