"""Who decides each setting of a run. `resolve` is pure, and is called once for a command.

The order is: a flag, what the run folder stores, the draft of --init, the hardware's default.
A flag that contradicts stored work is refused. Settings with one fixed default, such as sampling,
count as flags even where they are left out.
"""

from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import Any

from blockdraft.budget import Goal
from blockdraft.config import (
    DEFAULT_LENGTH,
    DEFAULT_TARGET,
    CodeSettings,
    DraftSettings,
    FeatureSettings,
    GroupSettings,
    Options,
    PrepareSettings,
    PromptSettings,
    RunSettings,
    Sampling,
    TargetSettings,
    TrainSettings,
    defaults_for,
    flag,
    given,
)
from blockdraft.data.shards import Manifest
from blockdraft.draft.config import (
    DraftConfig,
    check_shapes,
    derive_config,
    with_architecture,
    with_window,
)
from blockdraft.errors import InputError, refuse_changes
from blockdraft.files import digest
from blockdraft.run.folder import RunFolder
from blockdraft.run.inputs import InitialDraft, Stored, TargetFacts
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.target.chat import Chat
from blockdraft.train.checkpoint import Checkpoint
from blockdraft.train.state import Recipe, Setup

NEUTRAL_SAMPLING = {"min_p": 0.0, "repetition_penalty": 1.0}  # a manifest holds only other values
TRAIN_ADVICE = " `blockdraft train` with the same --out trains on what is prepared."


@dataclass(frozen=True)
class Flags:
    """What the user asked for."""

    options: Options
    entries: list[str]  # of --data, or the default ones
    minutes: float | None
    chat_template: str | None = None  # the text that the flag names
    request_templates: tuple[str, ...] = ()  # those in the file that the flag names

    @property
    def prepares(self) -> bool:
        return PrepareSettings in self.options.groups

    @property
    def trains(self) -> bool:
        return TrainSettings in self.options.groups

    @property
    def has_served_target(self) -> bool:
        """Whether the target's layers run only in a server."""
        return self.options[FeatureSettings].features == "server"

    @property
    def group_by(self) -> str | None:
        return (
            self.options[GroupSettings].group_by if GroupSettings in self.options.groups else None
        )


@dataclass(frozen=True)
class PreparePlan:
    """For one domain."""

    folder: RunFolder
    sources: list[str]
    share: float  # of the time, the prompts and the disk that all sources have
    stored: Manifest | None
    chat: Chat
    style: RequestStyle
    max_length: int
    max_new_tokens: int
    settings: dict[str, Any]  # of the manifest, which may not change when the work continues
    goal: Goal  # in prompts, if the stored round continues
    batch_size: int
    features: FeatureSettings


@dataclass(frozen=True)
class DomainPlan:
    name: str
    place: Path  # of its prepared data: a run folder, or a data folder
    prepare: PreparePlan | None  # None if it is prepared already


@dataclass(frozen=True)
class TrainPlan:
    setup: Setup
    goal: Goal  # in steps
    checkpoint_every: int


@dataclass(frozen=True)
class RunPlan:
    target: str
    config: DraftConfig
    init: InitialDraft | None
    checkpoint: Checkpoint | None
    entries: list[str]
    domains: list[DomainPlan]
    train: TrainPlan | None  # None for `prepare`


def target_name(flags: Flags, stored: Stored, init: InitialDraft | None) -> str:
    """Apart from `resolve`, which needs what the target's files say."""
    if named := flags.options[TargetSettings].target:
        return named
    if not flags.prepares:
        return stored.prepared[flags.entries[0]].manifest.origin.target.name
    if init is None:
        return DEFAULT_TARGET
    if init.origin is None:
        raise InputError(f"The draft {init.name} does not name its target. Give --target.")
    return init.origin.target.name


def resolve(
    flags: Flags, stored: Stored, init: InitialDraft | None, target: TargetFacts, on_gpu: bool
) -> RunPlan:
    check_mix(flags.options[RunSettings].mix, len(flags.entries))
    config = resolve_draft(flags, stored, init, target, on_gpu)
    train = resolve_training(flags, stored, init, config, on_gpu) if flags.trains else None
    domains = resolve_domains(flags, stored, init, target, on_gpu)
    return RunPlan(target.name, config, init, stored.checkpoint, flags.entries, domains, train)


def check_mix(mix: list[float] | None, count: int) -> None:
    if mix is not None and len(mix) != count:
        raise InputError(
            f"--mix has {len(mix)} weights and --data has {count} entries. Give one for each."
        )


def resolve_draft(
    flags: Flags, stored: Stored, init: InitialDraft | None, target: TargetFacts, on_gpu: bool
) -> DraftConfig:
    asked = flags.options[DraftSettings]
    if stored.checkpoint and flags.trains:
        return stored.checkpoint.state.setup.config  # `resolve_training` refuses other flags
    if init is not None:
        return adapted_config(init, asked, target, on_gpu)
    if not flags.prepares:
        asked = replace(stored.draft_flags, **given(asked, DraftSettings))
    return derive_config(target.shape, asked, target.spare_token, on_gpu)


def adapted_config(
    init: InitialDraft, asked: DraftSettings, target: TargetFacts, on_gpu: bool
) -> DraftConfig:
    """The draft's own, but for a new block size or window, or a head for a draft that has none."""
    config = init.config
    check_shapes(init.name, config, target.name, target.shape)
    if asked.architecture and config.head is None:
        config = with_architecture(config, asked.architecture, on_gpu)
    block_size = asked.block_size or config.block_size
    config = replace(config, block_size=block_size, num_target_layers=target.shape.layers)
    if asked.draft_window is not None and set(config.windows) != {asked.draft_window or None}:
        config = with_window(config, asked.draft_window)
    for name, value in given(asked, DraftSettings).items():
        own = getattr(config.settings(), name)
        if value != own:
            raise InputError(
                f"{flag(name)} is {value}, but the draft of --init has {own}. Remove it."
            )
    return config


def resolve_training(
    flags: Flags, stored: Stored, init: InitialDraft | None, config: DraftConfig, on_gpu: bool
) -> TrainPlan:
    settings = flags.options[TrainSettings]
    recipe_flags = given(settings, Recipe)
    init_name = init.name if init else None
    mix = flags.options[RunSettings].mix
    steps = settings.steps
    if stored.checkpoint:
        setup = stored.checkpoint.state.setup
        goal = stored.checkpoint.state.goal
        if steps is not None:  # they count from the start of the round
            steps += stored.checkpoint.state.first_step
        asked = given(flags.options[DraftSettings], DraftSettings) | recipe_flags
        asked |= {key: value for key, value in (("init", init_name), ("mix", mix)) if value}
        before = {"init": None, "mix": None} | setup.settings()
        refuse_changes(before, asked, stored.folder.checkpoints)
    else:
        recipe = Recipe.default(on_gpu)
        if init is not None:
            if settings.recency_share:
                raise InputError("--recency-share starts a new draft. Remove it, or --init.")
            recipe = recipe.for_adapting()
        setup = Setup(config, replace(recipe, **recipe_flags), init_name, mix, stored.is_fair)
        goal = Goal()
    every = settings.checkpoint_every or defaults_for(on_gpu).checkpoint_every
    return TrainPlan(setup, goal.updated(steps, flags.minutes), every)


def resolve_domains(
    flags: Flags, stored: Stored, init: InitialDraft | None, target: TargetFacts, on_gpu: bool
) -> list[DomainPlan]:
    """Sources share one domain, unless they must be weighed or validated apart."""
    mix = flags.options[RunSettings].mix
    sources = [entry for entry in flags.entries if entry not in stored.prepared]
    is_pooled = mix is None and init is None
    weights = mix or [1.0] * len(flags.entries)
    total = sum(w for entry, w in zip(flags.entries, weights, strict=True) if entry in sources)

    domains = []
    count = 0  # of those to prepare
    for entry, weight in zip(flags.entries, weights, strict=True):
        if entry in stored.prepared:
            domains.append(DomainPlan(entry, stored.prepared[entry].folder, None))
        elif count == 0 or not is_pooled:
            count += 1
            own = sources if is_pooled else [entry]
            share = 1.0 if is_pooled else weight / total
            plan = resolve_preparing(flags, stored, init, target, on_gpu, count, own, share)
            domains.append(DomainPlan(" ".join(own), plan.folder.path, plan))

    if stored.checkpoint and flags.prepares and len(domains) > 1:
        before = {"the count of domains": len(stored.checkpoint.state.data_digests)}
        refuse_changes(before, {"the count of domains": len(domains)}, stored.folder.checkpoints)
    return domains


def resolve_preparing(
    flags: Flags,
    stored: Stored,
    init: InitialDraft | None,
    target: TargetFacts,
    on_gpu: bool,
    number: int,
    sources: list[str],
    share: float,
) -> PreparePlan:
    asked = flags.options[PrepareSettings]
    limits = flags.options[PromptSettings]
    sampling = flags.options[Sampling]
    features = flags.options[FeatureSettings]
    defaults = defaults_for(on_gpu)
    folder = stored.folder.for_source(number)
    manifest = stored.manifests[number - 1]
    if asked.server and asked.answers == "keep" and not flags.has_served_target:
        raise InputError("--server makes new answers. Drop it, or drop --answers keep.")

    chat = replace(target.chat, template=flags.chat_template, variables=limits.template_kwargs)
    if init is not None and init.origin is not None:
        chat = init.origin.complete(chat)
    before = manifest.settings if manifest else {}
    max_length = limits.max_length or before.get("max_length", DEFAULT_LENGTH)
    max_length = min(max_length, target.shape.context_limit)
    max_new_tokens = limits.max_new_tokens or before.get("max_new_tokens", defaults.max_new_tokens)
    code = flags.options[CodeSettings]
    if manifest:
        # Data without these settings was made from short requests.
        before = RequestStyle(code_requests="short").settings() | before
        code = replace(code, code_requests=code.code_requests or before["code_requests"])
    style = RequestStyle.of(code, flags.request_templates, chat)
    settings = {
        "seed": sampling.seed or 0,
        "answers": asked.answers,
        "chat_template": digest(chat.template or chat.tokenizer.chat_template),
        "template_kwargs": chat.variables or {},
        "max_length": max_length,
        "max_new_tokens": max_new_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        **style.settings(),
    }
    if manifest:
        refuse_changes(NEUTRAL_SAMPLING | before, settings, folder.data, TRAIN_ADVICE)
    for key, neutral in NEUTRAL_SAMPLING.items():
        if settings[key] == neutral:
            del settings[key]

    max_prompts = ceil(asked.max_prompts * share) if asked.max_prompts else None
    return PreparePlan(
        folder=folder,
        sources=sources,
        share=share,
        stored=manifest,
        chat=chat,
        style=style,
        max_length=max_length,
        max_new_tokens=max_new_tokens,
        settings=settings,
        goal=(manifest.goal if manifest else Goal()).updated(max_prompts, flags.minutes),
        batch_size=asked.batch_size or defaults.batch_size,
        features=replace(features, cache_gb=features.cache_gb * share),
    )
