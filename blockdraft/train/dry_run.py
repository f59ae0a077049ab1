"""A first step that changes nothing, to show what memory, the back end and the kernels will do."""

import torch

from blockdraft import ranks
from blockdraft.console import note
from blockdraft.data.batches import Anchored
from blockdraft.data.shards import Samples
from blockdraft.errors import InputError
from blockdraft.quant.health import Comparison, watching
from blockdraft.ranks import local
from blockdraft.train.trainer import Trainer

FEWER_ACTIVATIONS = "lower --micro-batch or --anchors, or add --activation-checkpointing"


def dry_run(trainer: Trainer, samples: Samples) -> dict[str, float]:
    """Run the largest batch that can come, to run out of memory now if ever.

    Returns the share of each kind of state that a rank holds at most.
    """
    comparison = Comparison(trainer.quantized)
    try:
        with watching(comparison.layers, comparison):
            trainer.gradients(largest_batch(trainer, samples))
        held = held_shares(trainer)
        trainer.backend.finish_step()
    except torch.OutOfMemoryError as error:
        raise InputError(f"The largest batch does not fit. To fit, {FEWER_ACTIVATIONS}.") from error
    if comparison.layers:
        check_kernels(comparison)
    if ranks.count() > 1:
        launch = trainer.execution.launch
        shares = ", ".join(f"{share:.0%} of the {name}" for name, share in held.items())
        note(f"Under {launch.name}, each of {ranks.count()} processes holds {shares}.")
        if unsharded := [name for name in launch.sharded if held.get(name) == 1]:
            raise InputError(f"{launch.name} did not shard the {unsharded[0]}. Check its config.")
    return held


def largest_batch(trainer: Trainer, samples: Samples) -> list[Anchored]:
    """The longest samples, with their anchors at the end."""
    recipe = trainer.recipe
    count = min(recipe.global_batch, trainer.execution.micro_batch * ranks.count())
    drawn = []
    for sample in samples.longest(count):
        last = len(sample.ids) - 2
        anchors = torch.arange(last - recipe.anchors, last) + 1
        drawn.append(Anchored(sample, anchors.clamp(min=min(sample.start, last))))
    return drawn


def held_shares(trainer: Trainer) -> dict[str, float]:
    size = sum(weight.numel() for weight in trainer.backend.weights.values())
    held = {name: count / size for name, count in trainer.backend.held().items()}
    muon = trainer.optimizers[0]
    momenta = [state["momentum"] for state in muon.state.values()]
    own = sum(local(momentum).numel() for momentum in momenta)
    held["optimizer state"] = own / sum(momentum.numel() for momentum in momenta)
    of_all_ranks = ranks.gather(held)
    return {name: max(each[name] for each in of_all_ranks) for name in held}


def check_kernels(comparison: Comparison) -> None:
    found = ranks.concatenate(list(comparison.disagreements().items()))
    name, worst = max(found, key=lambda item: item[1])
    if worst > 1:
        raise InputError(
            f"The real kernel of {name} differs from the emulation by {worst:.3g} times the "
            "tolerance. Choose other --kernels or another --precision, and report this."
        )
    note(f"The real kernels agree with the emulation, within {worst:.0%} of the tolerance.")
