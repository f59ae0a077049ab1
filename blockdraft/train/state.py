"""What a checkpoint holds beside its tensors: what is trained, and how far it has come."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from blockdraft.budget import Goal
from blockdraft.config import INIT_LEARNING_RATE_FACTOR, defaults_for
from blockdraft.data.shards import FAIR
from blockdraft.draft.config import DraftConfig
from blockdraft.eval.results import Validation
from blockdraft.formats.dflash import config_from_json, config_to_json


@dataclass(frozen=True)
class Recipe:
    global_batch: int
    anchors: int
    learning_rate: float
    loss_vocabulary: int
    seed: int
    recency_share: float = 0.0
    context_share: float = 1.0
    weight_decay: float = 0.05
    feature_loss: float = 0.0
    slot_decay: float = 1.0

    @classmethod
    def default(cls, on_gpu: bool) -> "Recipe":
        usual = defaults_for(on_gpu)
        return cls(
            global_batch=usual.global_batch,
            anchors=usual.anchors,
            learning_rate=usual.learning_rate,
            loss_vocabulary=usual.loss_vocabulary,
            seed=0,
            recency_share=usual.recency_share,
            context_share=usual.context_share,
            weight_decay=usual.weight_decay,
            feature_loss=usual.feature_loss,
            slot_decay=usual.slot_decay,
        )

    def for_adapting(self) -> "Recipe":
        """With smaller steps, and without the aids for a new draft, which would make it forget."""
        learning_rate = self.learning_rate * INIT_LEARNING_RATE_FACTOR
        return Recipe(
            self.global_batch, self.anchors, learning_rate, self.loss_vocabulary, self.seed
        )


@dataclass(frozen=True)
class Setup:
    """What may not change when a run continues."""

    config: DraftConfig
    recipe: Recipe
    init: str | None = None  # the draft that it started from
    mix: list[float] | None = None
    is_fair: bool = False  # without `mix`: sources share equally, and else their answers do

    def settings(self) -> dict[str, Any]:
        """Under the names of the flags, as they are stored and shown."""
        settings: dict[str, Any] = {
            "architecture": self.config.architecture,
            "block_size": self.config.block_size,
            "draft_layers": len(self.config.windows),
            "target_layer_ids": list(self.config.target_layer_ids),
            "mask_token_id": self.config.mask_token_id,
            "draft_heads": self.config.heads,
            "draft_kv_heads": self.config.kv_heads,
            "draft_mlp_size": self.config.mlp_size,
            "draft_window": self.config.window or 0,
            "sample_from_anchor": self.config.sample_from_anchor,
            "global_batch": self.recipe.global_batch,
            "anchors": self.recipe.anchors,
            "learning_rate": self.recipe.learning_rate,
            "loss_vocabulary": self.recipe.loss_vocabulary,
            "seed": self.recipe.seed,
            "recency_share": self.recipe.recency_share,
            "context_share": self.recipe.context_share,
            "weight_decay": self.recipe.weight_decay,
            "feature_loss": self.recipe.feature_loss,
            "slot_decay": self.recipe.slot_decay,
        }
        if self.init:
            settings["init"] = self.init
        if self.mix:
            settings["mix"] = self.mix
        elif self.is_fair:
            settings["shares"] = FAIR
        return settings


def newest_set(domain: str) -> str:
    return f"{domain} (newest)"


@dataclass
class TrainState:
    setup: Setup
    # For each domain:
    names: list[str] = field(default_factory=list)
    data_digests: list[str] = field(default_factory=list)  # may not change either
    data_folders: list[str] = field(default_factory=list)  # empty for the run's own data alone

    samples: int = 0
    step: int = 0
    goal: Goal = field(default_factory=Goal)  # the step at which this round ends
    seconds: float = 0.0  # of this round

    # A round trains on after the data has grown, with a budget and a schedule of its own.
    round: int = 1
    first_step: int = 0  # the steps of earlier rounds
    data_rounds: list[int] = field(default_factory=list)  # each domain's last; empty means 1
    first_new: list[int] = field(default_factory=list)  # each domain's first shard that is new

    # The saved draft's step and validation acceptance length: over all, and for each of `sets`.
    best_step: int = 0
    best: float | None = None
    best_lengths: list[float | None] = field(default_factory=list)
    initial_lengths: list[float | None] = field(default_factory=list)  # of the draft to beat
    latest: float | None = None  # the last validation, whether or not it was the best
    newest: list[str] = field(default_factory=list)  # the domains whose new answers are validated
    # The last step's metrics, if a server failed before the validation that it is due.
    unvalidated: dict[str, Any] | None = None

    @property
    def sets(self) -> list[str]:
        """The names of the validation sets."""
        return [*self.names, *map(newest_set, self.newest)]

    @property
    def has_replaced_draft(self) -> bool:
        """Whether the saved draft is of this round."""
        return self.best_step > self.first_step

    @property
    def round_steps(self) -> int:
        return self.step - self.first_step

    @property
    def round_goal(self) -> int | None:
        return None if self.goal.count is None else self.goal.count - self.first_step

    def validation(self) -> dict[str, Validation]:
        rows = zip_longest(self.sets, self.initial_lengths, self.best_lengths)
        return {name: {"before": before, "after": after} for name, before, after in rows}

    def to_json(self) -> dict[str, Any]:
        return {
            "settings": self.setup.settings() | {"data": self.data_digests},
            "draft": config_to_json(self.setup.config),
            "data": self.data_folders,
            "samples": self.samples,
            "step": self.step,
            "steps": self.goal.count,
            "minutes": self.goal.minutes,
            "seconds": self.seconds,
            "best": self.best,
            "best_step": self.best_step,
            "names": self.names,
            "lengths": self.best_lengths,
            "before": self.initial_lengths,
            "latest": self.latest,
            "newest": self.newest,
            "unvalidated": self.unvalidated,
            "round": self.round,
            "first_step": self.first_step,
            "data_rounds": self.data_rounds,
            "first_new": self.first_new,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], where: object) -> "TrainState":
        settings = stored["settings"]
        recipe = Recipe(
            global_batch=settings["global_batch"],
            anchors=settings["anchors"],
            learning_rate=settings["learning_rate"],
            loss_vocabulary=settings["loss_vocabulary"],
            seed=settings["seed"],
            recency_share=settings.get("recency_share", 0.0),
            context_share=settings.get("context_share", 1.0),
            weight_decay=settings.get("weight_decay", 0.05),
            feature_loss=settings.get("feature_loss", 0.0),
            slot_decay=settings.get("slot_decay", 1.0),
        )
        config = config_from_json(stored["draft"], where)
        is_fair = settings.get("shares") == FAIR
        return cls(
            setup=Setup(config, recipe, settings.get("init"), settings.get("mix"), is_fair),
            names=stored["names"],
            data_digests=settings["data"],
            data_folders=stored["data"],
            samples=stored["samples"],
            step=stored["step"],
            goal=Goal(stored["steps"], stored["minutes"]),
            seconds=stored["seconds"],
            best_step=stored["best_step"],
            best=stored["best"],
            best_lengths=stored["lengths"],
            initial_lengths=stored["before"],
            latest=stored.get("latest"),
            newest=stored.get("newest", []),
            unvalidated=stored.get("unvalidated"),
            round=stored.get("round", 1),
            first_step=stored.get("first_step", 0),
            data_rounds=stored.get("data_rounds", []),
            first_new=stored.get("first_new", []),
        )
