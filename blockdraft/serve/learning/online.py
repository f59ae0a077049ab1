"""Training with no end in sight, on answers that keep coming.

It takes the steps of `Trainer` at a constant learning rate. A run's rate falls at its end, which
settles the weights. Here a running average of them does that, and is the candidate for serving.
"""

from math import ceil

import torch

from blockdraft.data.domains import Mixture
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.draft.network import Draft
from blockdraft.train.checkpoint import Checkpoint
from blockdraft.train.initialization import refresh_shortlist
from blockdraft.train.state import TrainState
from blockdraft.train.tracking import StepMetrics
from blockdraft.train.trainer import Execution, Trainer

NEWEST_PART = 0.25  # of the answers,
NEWEST_SHARE = 0.5  # which get this share of the draws to themselves
AVERAGED_STEPS = 50
AVERAGED_SHARE = 0.1  # of the steps so far, while that is fewer


def favouring_newest(samples: list[Sample]) -> Mixture:
    """The older ones have had their turns already. `samples` has the newest first."""
    newest = samples[: ceil(NEWEST_PART * len(samples))]
    return Mixture([samples, newest], [1 - NEWEST_SHARE, NEWEST_SHARE])


class OnlineTrainer:
    def __init__(
        self,
        state: TrainState,
        features: Features,
        samples: list[Sample],
        execution: Execution,
        start: Checkpoint | Draft | None,
    ) -> None:
        """The average is not in a checkpoint, and starts anew from the weights."""
        self.state = state
        self.trainer = Trainer(state, features, samples, execution, start)
        self.weights = self.trainer.backend.weights
        self.average = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self.data: Mixture
        self.use(samples)

    def use(self, samples: list[Sample]) -> None:
        """From the next step on. The newest comes first."""
        self.data = favouring_newest(samples)
        refresh_shortlist(self.trainer.student, self.data)

    def step(self) -> StepMetrics:
        try:
            metrics = self.trainer.step(self.data)
        finally:  # or a step that failed would leave its gradients to the next
            self.trainer.backend.finish_step()
        self.state.seconds += metrics.seconds
        steps = min(AVERAGED_STEPS, 1 + AVERAGED_SHARE * self.state.step)
        with torch.no_grad():
            for name, weight in self.weights.items():
                self.average[name].lerp_(weight, 1 / steps)
        return metrics

    def averaged(self) -> Draft:
        """The average as a draft in the target's dtype, with weights of its own."""
        student = self.trainer.student
        copies = {name: weight.clone() for name, weight in self.average.items()}
        return student.folded(copies).to(student.target.dtype).requires_grad_(False)
