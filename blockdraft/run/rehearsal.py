"""A first step that changes nothing, to show what memory, the back end and the kernels will do."""

import torch

from blockdraft import ranks
from blockdraft.console import note
from blockdraft.data.shards import Samples
from blockdraft.errors import InputError
from blockdraft.quant.health import Comparison, watching
from blockdraft.run.memory import ADVICE
from blockdraft.train.launch import Launch
from blockdraft.train.trainer import Trainer


def check_kernels(comparison: Comparison) -> None:
    found = [item for each in ranks.gather(comparison.disagreements()) for item in each.items()]
    name, worst = max(found, key=lambda item: item[1])
    if worst > 1:
        raise InputError(
            f"The real kernel of {name} differs from the emulation by {worst:.3g} times the "
            "tolerance. Choose other --kernels or another --precision, and report this."
        )
    note(f"The real kernels agree with the emulation, within {worst:.0%} of the tolerance.")


def rehearse(trainer: Trainer, samples: Samples, launch: Launch) -> dict[str, float]:
    """Returns the share of each kind of state that a rank holds at most."""
    comparison = Comparison(trainer.quantized)
    try:
        with watching(comparison.layers, comparison):
            held = trainer.rehearse(samples)
    except torch.OutOfMemoryError as error:
        advice = ADVICE["activations"]
        raise InputError(f"The largest batch does not fit. To fit, {advice}.") from error
    if comparison.layers:
        check_kernels(comparison)
    if ranks.count() > 1:
        shares = ", ".join(f"{share:.0%} of the {name}" for name, share in held.items())
        note(f"Under {launch.name}, each of {ranks.count()} processes holds {shares}.")
        if whole := [name for name in launch.sharded if held.get(name) == 1]:
            raise InputError(f"{launch.name} did not shard the {whole[0]}. Check its config.")
    return held
