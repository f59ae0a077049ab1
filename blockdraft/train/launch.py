"""The back end that `accelerate launch` asked for.

On a CPU accelerate would quietly run DDP instead, and under ZeRO-3 or FSDP transformers would shard
the frozen target as it loads. So the request is taken out of the environment, and `backends` meets
it, with the same code on every device.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from blockdraft.console import note
from blockdraft.errors import InputError
from blockdraft.files import read_json


def is_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1", "yes")


def no_offload(where: str) -> InputError:
    return InputError(
        f"Offloading is not supported. Remove it from {where}; to save memory, use "
        "--shard-target or --activation-checkpointing."
    )


def zero_settings() -> dict[str, Any]:
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    zero = {} if path.lower() == "none" else read_json(Path(path)).get("zero_optimization", {})
    zero = {key: value for key, value in zero.items() if value != "auto"}
    for kind in ("optimizer", "param"):
        usual = os.environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{kind.upper()}_DEVICE", "none")
        if zero.pop(f"offload_{kind}", {}).get("device", usual).lower() not in ("none", "auto"):
            raise no_offload("the DeepSpeed config")
    zero.setdefault("stage", int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")))
    if zero["stage"] not in (1, 2, 3):
        raise InputError(f"ZeRO stage {zero['stage']} is not supported. Choose 1, 2 or 3.")
    return zero


@dataclass(frozen=True)
class Launch:
    backend: Literal["ddp", "fsdp2", "deepspeed"] = "ddp"
    zero: dict[str, Any] = field(default_factory=dict)  # DeepSpeed's `zero_optimization`
    reshard: bool = True  # FSDP2's `reshard_after_forward`
    recompute: bool = False

    @classmethod
    def take(cls) -> "Launch":
        launch = cls()
        if is_set("ACCELERATE_USE_DEEPSPEED"):
            launch = cls("deepspeed", zero_settings())
        elif is_set("ACCELERATE_USE_FSDP"):
            if is_set("FSDP_OFFLOAD_PARAMS"):
                raise no_offload("the FSDP config")
            if os.environ.get("FSDP_VERSION", "2") != "2":
                note("FSDP2 is used in place of FSDP1.")
            reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "").lower() != "false"
            launch = cls("fsdp2", {}, reshard, is_set("FSDP_ACTIVATION_CHECKPOINTING"))
        if is_set("ACCELERATE_USE_MEGATRON_LM"):
            raise InputError("Megatron-LM is not supported. Launch with DDP, FSDP2 or DeepSpeed.")
        if launch.backend != "ddp" and "LOCAL_RANK" not in os.environ:
            raise InputError(f"{launch.name} needs a launcher. Start with `accelerate launch`.")
        for name in ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP"):
            os.environ.pop(name, None)
        return launch

    @property
    def name(self) -> str:
        return f"zero{self.zero['stage']}" if self.zero else self.backend

    @property
    def sharded(self) -> tuple[str, ...]:
        """What each rank holds only a part of."""
        stage = 3 if self.backend == "fsdp2" else self.zero.get("stage", 0)
        return ("optimizer state", "gradients", "weights")[:stage]
