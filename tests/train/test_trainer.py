import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from blockdraft.data.batches import Anchored
from blockdraft.train.optimizer import Muon, rate_factor
from blockdraft.train.trainer import Recipe, Trainer
from tests import tiny


def gradients(order, micro_batch, folder):
    AcceleratorState._reset_state(reset_partial_state=True)
    student = tiny.shaken(tiny.student(tiny.target()))
    features, recipe = tiny.features(student, folder), Recipe(4, 4, 1e-3, tiny.VOCABULARY, 0)
    drawn = [Anchored(tiny.sample(3, 9, i), torch.arange(3, 3 + (1, 1, 4, 4)[i])) for i in order]
    loss = Trainer(Accelerator(cpu=True), student, features, recipe, micro_batch).gradients(drawn)
    return loss, [weight.grad for weight in student.parameters()]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_regrouping_a_batch_does_not_change_its_gradient(order, tmp_path):
    whole = gradients(range(4), 4, tmp_path)
    torch.testing.assert_close(gradients(order, 2, tmp_path), whole, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_follows_that_of_torch(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = (start.clone().requires_grad_() for _ in range(2))
    options = {"weight_decay": 0.05, "momentum": 0.9, "ns_steps": 4}
    optimizers = (
        Muon([{"params": [ours]}], 0.1),
        torch.optim.Muon([theirs], 0.1, adjust_lr_fn="match_rms_adamw", **options),
    )
    for gradient in torch.randn(5, *shape):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # torch iterates in bf16


def test_the_rate_does_not_depend_on_the_count_of_steps_before_it_falls():
    assert [rate_factor(s, None) for s in range(40)] == [rate_factor(s, 100) for s in range(40)]
    assert 0 < rate_factor(99, 100) < rate_factor(70, 100) < rate_factor(40, 100) == 1
