"""DDP, FSDP2 and ZeRO. Each gives the one optimizer its `weights`, with averaged gradients."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from blockdraft import ranks
from blockdraft.errors import InputError
from blockdraft.ranks import full_tensor, local, split_like
from blockdraft.train.launch import Launch
from blockdraft.train.student import Student


class Backend:
    """One process, or DDP."""

    name = "ddp"

    def __init__(self, student: Student, accelerator: Accelerator, launch: Launch) -> None:
        self.student = student
        self.accelerator = accelerator
        self.model = self.wrap(launch)
        self.weights: dict[str, Tensor] = self.optimizer_weights()

    def wrap(self, launch: Launch) -> Any:
        return self.accelerator.prepare(self.student)

    def optimizer_weights(self) -> dict[str, Tensor]:
        return dict(self.student.named_parameters())

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """Holds one micro-batch's forward and backward."""
        return nullcontext() if is_last else self.accelerator.no_sync(self.model)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def collect(self) -> None:
        """Put the step's gradients on `weights`."""

    def finish_step(self) -> None:
        """End the step: the model takes the new `weights`, and forgets its gradients."""
        for weight in self.weights.values():
            weight.grad = None

    def held(self) -> dict[str, int]:
        """How many of the model's values this rank stores between passes."""
        weights = (getattr(weight, "ds_tensor", weight) for weight in self.student.parameters())
        return {"weights": sum(local(weight).numel() for weight in weights)}


class FullyShard(Backend):
    name = "fsdp2"

    def wrap(self, launch: Launch) -> Any:
        mesh = init_device_mesh(self.accelerator.device.type, (ranks.count(),))
        for module in (*self.student.draft.layers, self.student):
            fully_shard(module, mesh=mesh, reshard_after_forward=launch.reshard)
        return self.student

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext()  # to delay the reduction would keep unsharded gradients


class NoOpOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        """ZeRO's step only passes on the weights that ours has set."""


class Zero(Backend):
    """ZeRO hands an optimizer flat partitions, and Muon needs matrices. So the optimizer steps a
    copy that is sharded by rows, through DeepSpeed's functions that get and set fragments."""

    def wrap(self, launch: Launch) -> Any:
        self.deepspeed = import_deepspeed(self.accelerator.device)
        mesh = init_device_mesh(self.accelerator.device.type, (ranks.count(),))
        self.rows: dict[str, Tensor] = {
            name: distribute_tensor(weight.detach().clone(), mesh, [Shard(0)], src_data_rank=None)
            for name, weight in self.student.named_parameters()
        }
        bucket = min(2**26, max(weight.numel() for weight in self.rows.values()))
        zero = {"reduce_bucket_size": bucket, "stage3_param_persistence_threshold": 0}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": zero | launch.zero,
        }
        optimizer = NoOpOptimizer(self.student.parameters(), {"lr": 0.0})
        with redirect_stdout(sys.stderr):
            engine, *_ = self.deepspeed.initialize(
                model=self.student, optimizer=optimizer, config=config
            )
        self.name = f"zero{int(engine.zero_optimization_stage())}"
        return engine

    def optimizer_weights(self) -> dict[str, Tensor]:
        return self.rows

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        self.model.set_gradient_accumulation_boundary(is_last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.model.backward(loss)

    def collect(self) -> None:
        for name, weight in self.student.named_parameters():
            gradient = self.deepspeed.utils.safe_get_full_grad(weight)
            self.rows[name].grad = split_like(gradient, self.rows[name])

    def finish_step(self) -> None:
        for name, weight in self.student.named_parameters():
            self.deepspeed.utils.safe_set_full_fp32_param(weight, full_tensor(self.rows[name]))
        self.model.step()
        super().finish_step()

    def held(self) -> dict[str, int]:
        if self.name == "zero3":
            parts = self.model.optimizer.fp32_partitioned_groups_flat
        else:
            parts = self.model.optimizer.single_partition_of_fp32_groups
        return super().held() | {"master weights": sum(part.numel() for part in parts)}


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    try:
        with redirect_stdout(sys.stderr):  # its logger keeps the stream that it finds
            import deepspeed
    except ImportError as error:
        raise InputError("DeepSpeed is not installed. Run `pip install deepspeed`.") from error
    # On a CPU it would compile an operator that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def make_backend(student: Student, accelerator: Accelerator, launch: Launch) -> Backend:
    kind = {"ddp": Backend, "fsdp2": FullyShard, "deepspeed": Zero}[launch.backend]
    return kind(student, accelerator, launch)
