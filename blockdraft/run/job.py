"""A job: the processes that hold one run folder, with their plan and the target that they share."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, partial
from math import ceil
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.config import (
    CodeSettings,
    DeviceSettings,
    FeatureSettings,
    Options,
    PromptSettings,
    RunSettings,
    TargetSettings,
)
from blockdraft.console import note, working
from blockdraft.data.capture.base import Capture
from blockdraft.data.capture.connecting import connect
from blockdraft.data.capture.features import ServerFeatures
from blockdraft.data.domains import Domain
from blockdraft.data.features import Features
from blockdraft.errors import InputError
from blockdraft.inference.models import check_target_matches
from blockdraft.run.folder import RunFolder
from blockdraft.run.inputs import InitialDraft, Stored, TargetFacts
from blockdraft.run.memory import Estimate
from blockdraft.run.plan import Flags, RunPlan, resolve, target_name
from blockdraft.sources.code.request_style import read_templates
from blockdraft.sources.files.text_files import has_bad_byte
from blockdraft.sources.reading import is_remote
from blockdraft.target.adapter import Target
from blockdraft.target.chat import read_template
from blockdraft.target.loading import default_device, load_target
from blockdraft.target.served import ServedTarget
from blockdraft.train.launch import Launch

LONGEST_WAIT = timedelta(hours=2)  # the other ranks wait while the first reads the sources
SHARING_SECONDS = 10  # a network file system may show a new file late


@dataclass
class Job:
    flags: Flags
    plan: RunPlan
    folder: RunFolder
    budget: Budget
    accelerator: Accelerator
    launch: Launch
    stack: ExitStack  # which is closed when the job ends

    @property
    def options(self) -> Options:
        """For the settings that only a flag decides. The plan has all others."""
        return self.flags.options

    @cached_property
    def target(self) -> Target:
        """Loaded at its first use, which all ranks must make together."""
        precision = self.options[TargetSettings].precision
        if self.flags.has_served_target:
            with self.budget.paused(), working(f"Loading {self.plan.target} without its layers"):
                return ServedTarget(self.plan.target, precision)
        with self.budget.paused(), working(f"Loading {self.plan.target}"):
            target = load_target(
                self.plan.target, precision, self.options[DeviceSettings].shard_target
            )
        dtype = str(target.dtype).removeprefix("torch.")
        parts = f", sharded {ranks.count()} ways" if target.sharded else ""
        note(f"Target: {self.plan.target}, in {dtype} on {target.device.type}{parts}.")
        return target

    @cached_property
    def capture(self) -> Capture:
        """The server of --features server. Its first use checks it, on all ranks together."""
        target = self.target
        taps = self.plan.config.target_layer_ids
        with self.budget.paused():
            return self.stack.enter_context(connect(self.options[FeatureSettings], target, taps))

    def features(self, domains: list[Domain], is_read_only: bool = False) -> Features:
        """For the draft of the plan, with the caches of this run and of its domains."""
        settings = self.options[FeatureSettings]
        taps = self.plan.config.target_layer_ids
        if self.flags.has_served_target:
            return ServerFeatures(self.capture, taps, settings)
        caches = [self.folder.features, *(RunFolder.of_domain(each).features for each in domains)]
        if is_read_only:
            settings = replace(settings, cache_gb=0)
        return Features(self.target, taps, caches, settings)

    def estimate(self, length: int) -> Estimate:
        precision = self.options[TargetSettings].precision
        devices = self.options[DeviceSettings]
        if self.flags.has_served_target:
            return Estimate.of_served_target(self.plan.target, precision, devices)
        return Estimate.of_target(self.plan.target, precision, devices, length)

    def check_init(self) -> None:
        if self.plan.init is not None:
            check_target_matches(self.plan.init.name, self.plan.init.origin, self.target)

    def open_domains(self) -> list[Domain]:
        """As the main rank sees them. A network file system may show the others older manifests."""

        def open_checked() -> list[Domain]:
            domains = [Domain.open(domain.place) for domain in self.plan.domains]
            for domain in domains:
                domain.manifest.check_shards(domain.folder)
            return domains

        return ranks.on_main(open_checked)


@contextmanager
def open_job(options: Options, entries: list[str], budget: Budget) -> Iterator[Job]:
    """Lock the run folder, read what it holds, and resolve the settings."""
    settings = options[RunSettings]
    folder = RunFolder(Path(settings.out).expanduser())
    if has_bad_byte(str(folder.path)):  # neither Arrow nor safetensors can open such a path
        raise InputError(f"The name {settings.out} is not UTF-8. Give --out another folder.")
    flags = Flags(options, entries, budget.minutes)
    check_server_flags(flags)
    init = None
    if settings.init is not None:
        init = InitialDraft.read(settings.init, folder, options[TargetSettings].allow_pickle)
    if flags.prepares:
        flags = replace(
            flags,
            chat_template=read_template(options[PromptSettings].chat_template),
            request_templates=read_templates(options[CodeSettings]),
        )
        for entry in entries:
            is_remote(entry)  # refuses a missing path, before a run folder is made

    with join_ranks() as (accelerator, launch), ExitStack() as stack:
        ranks.on_main(lambda: stack.enter_context(folder.lock()))
        check_shared(folder.path)
        if flags.prepares:
            stored = ranks.on_main(partial(Stored.for_preparing, folder, entries))
        else:
            stored, entries = ranks.on_main(partial(Stored.for_training, folder, entries))
            flags = replace(flags, entries=entries)
        with budget.paused():
            target = TargetFacts.read(target_name(flags, stored, init), flags.has_served_target)
        plan = resolve(flags, stored, init, target, on_gpu=accelerator.device.type == "cuda")
        if plan.train is not None:
            warn_of_idle_ranks(plan.train.setup.recipe.global_batch, ranks.count())
        yield Job(flags, plan, folder, budget, accelerator, launch, stack)


def check_server_flags(flags: Flags) -> None:
    if flags.has_served_target and flags.options[DeviceSettings].shard_target:
        raise InputError("--features server loads no layers to shard. Remove --shard-target.")
    if flags.options[FeatureSettings].server and not (flags.prepares or flags.has_served_target):
        raise InputError("train takes only features from --server. Add --features server.")


def warn_of_idle_ranks(global_batch: int, processes: int) -> None:
    """A sequence is never split, so a step lasts as long as the largest share of the batch."""
    if global_batch % processes == 0:
        return
    places = ceil(global_batch / processes) * processes
    note(
        f"Warning: with --global-batch {global_batch}, {places - global_batch} of the {processes} "
        f"processes are idle for {'all' if places == processes else 'part'} of each step. "
        f"A new run with --global-batch {places} would use them all."
    )


@contextmanager
def join_ranks() -> Iterator[tuple[Accelerator, Launch]]:
    launch = Launch.take()
    on_cpu = default_device().type == "cpu"
    handlers = [
        DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
    ]
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        handlers.append(InitProcessGroupKwargs("gloo" if on_cpu else "nccl", timeout=LONGEST_WAIT))
    # The student casts for itself, so that every back end computes alike.
    accelerator = Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=handlers)
    if ranks.count() == 1 and {"ACCELERATE_USE_CPU", "MASTER_PORT"} <= set(os.environ):
        note(
            "Warning: accelerate started one process only, and with --cpu it ignores FSDP and "
            "DeepSpeed. Launch with a file of configs/accelerate, which work on a CPU too."
        )
    yield accelerator, launch
    accelerator.end_training()


def check_shared(folder: Path) -> None:
    """Every rank must see a file that the main one has just made."""
    mark = folder / ranks.on_main(lambda: f".shared.{secrets.token_hex(4)}.partial")
    ranks.on_main(mark.touch)
    deadline = time.monotonic() + SHARING_SECONDS
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = ranks.gather(mark.exists())
    ranks.on_main(mark.unlink)
    if not all(seen):
        raise InputError(
            f"Rank {seen.index(False)} does not see the same {folder} as rank 0. "
            "Give --out a folder that all nodes share."
        )


def describe(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in settings.items())
