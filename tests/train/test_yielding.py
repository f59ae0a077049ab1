"""A training step that gives way to other work."""

import threading

import torch

from blockdraft.data.domains import Mixture
from blockdraft.train.state import Recipe
from blockdraft.yielding import yield_point, yielding
from tests import tiny

SAMPLES = [tiny.sample(6, 20, seed) for seed in range(4)]
RECIPE = Recipe(global_batch=4, anchors=4, learning_rate=1e-2, loss_vocabulary=64, seed=0)


def test_a_step_waits_in_each_of_its_phases_and_ends_as_one_that_never_did(tmp_path):
    target = tiny.target()
    plain, paused = (tiny.trainer(target, SAMPLES, RECIPE, tmp_path) for _ in range(2))
    weight = paused.student.draft.norm.weight
    first = weight.detach().clone()
    phases = set()

    def wait():
        with torch._C.DisableTorchFunction():
            if torch._C._current_graph_task_id() != -1:
                phases.add("backward")
            elif weight.grad is None:
                phases.add("forward")
            elif torch.equal(weight, first):
                phases.add("update")

    for _ in range(2):
        plain.step(Mixture([SAMPLES]))
        with yielding(wait):
            paused.step(Mixture([SAMPLES]))
    assert phases == {"forward", "backward", "update"}
    torch.testing.assert_close(
        paused.student.state_dict(), plain.student.state_dict(), rtol=0, atol=0
    )


def test_only_the_thread_that_yields_waits():
    waits = []

    def work():
        torch.ones(2).sum()
        yield_point()

    with yielding(lambda: waits.append(threading.current_thread())):
        other = threading.Thread(target=work)
        other.start()
        other.join()
        work()
    work()
    assert waits == [threading.current_thread()] * 3
