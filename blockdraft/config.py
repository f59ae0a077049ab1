"""Typed settings. Each field is a flag and a YAML key; None means "derive it"."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar, cast, get_args

from blockdraft.errors import InputError

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MINUTES = 15.0
DEFAULT_NEW_TOKENS = 128
DEFAULT_LENGTH = 4096

Precision = Literal["auto", "fp32", "bf16", "fp8", "mxfp8", "nvfp4", "fp8-nvfp4"]
LOW_PRECISIONS = get_args(Precision)[3:]
Library = Literal["transformer-engine", "torchao"]
Storage = Literal["fp8", "nvfp4"]
Format = Literal["vllm", "sglang", "speculators", "gguf", "fp8", "nvfp4"]
EngineName = Literal["vllm", "sglang", "llama.cpp"]
Architecture = Literal["dflash", "dflash2"]
Verify = Literal["coupled", "rejection", "tokenwise"]


@dataclass(frozen=True)
class DeviceDefaults:
    """The defaults that differ between a CPU and a GPU. Both the code and the help read them."""

    max_new_tokens: int  # of prepare
    batch_size: int  # of prepare
    block_size: int
    global_batch: int
    anchors: int
    learning_rate: float
    loss_vocabulary: int
    checkpoint_every: int


CPU_DEFAULTS = DeviceDefaults(
    max_new_tokens=128,
    batch_size=96,
    block_size=8,
    global_batch=16,
    anchors=12,
    learning_rate=2e-3,
    loss_vocabulary=4096,
    checkpoint_every=250,
)
GPU_DEFAULTS = DeviceDefaults(
    max_new_tokens=1024,
    batch_size=256,
    block_size=16,
    global_batch=32,
    anchors=128,
    learning_rate=1e-3,
    loss_vocabulary=32768,
    checkpoint_every=500,
)


def defaults_for(on_gpu: bool) -> DeviceDefaults:
    return GPU_DEFAULTS if on_gpu else CPU_DEFAULTS


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting(default: Any, text: str, **bounds: float) -> Any:
    """A field with its help text and its bounds: `least`, `above`, `most`."""
    return field(default=default, metadata={"help": text, **bounds})


def check_bounds(name: str, value: float, bounds: Mapping[str, Any]) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        rule = "a finite number"
    elif "least" in bounds and value < bounds["least"]:
        rule = f"at least {bounds['least']}"
    elif "above" in bounds and value <= bounds["above"]:
        rule = f"above {bounds['above']}"
    elif "most" in bounds and value > bounds["most"]:
        rule = f"at most {bounds['most']}"
    else:
        return
    raise InputError(f"{flag(name)} must be {rule}, not {value}.")


@dataclass(frozen=True)
class Settings:
    """A group of settings that checks its own bounds."""

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            values = value if isinstance(value, list) else [value]
            for each in values:
                if isinstance(each, int | float):
                    check_bounds(item.name, each, item.metadata)


def given(settings: Any, keys: type) -> dict[str, Any]:
    """The values that the user set, among the fields of `keys`."""
    values = {item.name: getattr(settings, item.name) for item in fields(keys)}
    return {key: value for key, value in values.items() if value is not None}


Group = TypeVar("Group", bound=Settings)


class Options:
    """A command's groups of settings, by type."""

    def __init__(self, groups: Iterable[Settings]) -> None:
        self.groups = {type(group): group for group in groups}

    def __getitem__(self, group: type[Group]) -> Group:
        return cast(Group, self.groups[group])


@dataclass(frozen=True)
class TargetSettings(Settings):
    target: str | None = setting(None, "the model to speed up: a hub name or a folder")
    precision: Precision = setting(
        "auto", "formats below bf16 are for training the draft; the target then runs as under auto"
    )


@dataclass(frozen=True)
class DeviceSettings(Settings):
    shard_target: bool = setting(False, "split the target's layers over all processes")
    memory_gb: float | None = setting(
        None, "the memory that each process may count on; by default its device's", above=0
    )


@dataclass(frozen=True)
class RunSettings(Settings):
    out: str = setting("runs/default", "the run folder; repeating a command continues it")
    data: list[str] | None = setting(
        None, "source folders, files, hub datasets or prepared run folders; train takes the last"
    )
    init: str | None = setting(None, "a draft to start from: a hub name or a folder")
    mix: list[float] | None = setting(
        None, "a weight for each entry of --data; by default every answer counts alike", above=0
    )
    minutes: float | None = setting(None, "the time budget after downloads", above=0)


@dataclass(frozen=True)
class PromptSettings(Settings):
    chat_template: str | None = setting(
        None, "a Jinja file, or none for raw text; by default the target's own"
    )
    template_kwargs: dict[str, Any] | None = setting(
        None, """template variables as JSON, such as '{"enable_thinking": false}'"""
    )
    max_length: int | None = setting(None, "the most tokens in a prompt with its answer", least=2)
    max_new_tokens: int | None = setting(None, "the most tokens in a generated answer", least=1)


@dataclass(frozen=True)
class ColumnSettings(Settings):
    prompt_column: str | None = setting(None, "the column of prompts, if its name is unusual")
    answer_column: str | None = setting(None, "the column of answers, if its name is unusual")


@dataclass(frozen=True)
class Sampling(Settings):
    temperature: float = setting(0.0, "0 is greedy", least=0)
    top_p: float = setting(1.0, "keep the likeliest tokens up to this mass", above=0, most=1)
    top_k: int = setting(0, "keep this many tokens; 0 keeps all", least=0)
    verify: Verify = setting("coupled", "coupled gives the same text with any draft or none")
    seed: int | None = setting(
        None, "0 by default; generate draws a fresh one", least=0, most=2**63 - 1
    )
    min_p: float = setting(0.0, "drop tokens under this share of the likeliest", least=0, most=1)
    repetition_penalty: float = setting(1.0, "as in transformers; 1 is none", above=0)
    draft_temperature: float | None = setting(
        None, "changes only the acceptance; by default it follows --temperature", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.verify not in get_args(Verify):
            raise InputError(
                f"--verify must be coupled, rejection or tokenwise, not {self.verify!r}."
            )


@dataclass(frozen=True)
class Speculation(Settings):
    tree_nodes: int | None = setting(
        None,
        "tokens verified in each pass; by default the fastest count at each step",
        least=1,
        most=64,
    )
    generic: bool = setting(False, "run transformers' own layers, unfused and with no CUDA graphs")


@dataclass(frozen=True)
class PrepareSettings(Settings):
    answers: Literal["regenerate", "keep"] = setting(
        "regenerate", "keep uses logged answers as they are"
    )
    max_prompts: int | None = setting(None, "prompts to prepare, held-out ones included", least=1)
    batch_size: int | None = setting(None, "answers generated at once, per process", least=1)
    server: str | None = setting(None, "a vLLM or SGLang server that answers, as http://HOST:PORT")
    server_model: str | None = setting(None, "the target's name there, if it serves several")


@dataclass(frozen=True)
class DraftSettings(Settings):
    architecture: Architecture | None = setting(None, "dflash2 by default")
    block_size: int | None = setting(None, "the anchor plus its guesses", least=2, most=64)
    draft_layers: int | None = setting(None, "the draft's depth", least=1, most=64)
    target_layer_ids: list[int] | None = setting(None, "the target layers that give features")
    mask_token_id: int | None = setting(None, "the token that fills a block", least=0)


@dataclass(frozen=True)
class FeatureSettings(Settings):
    features: Literal["auto", "live", "cache"] = setting(
        "auto", "auto caches what fits on a CPU, and runs the target live on a GPU"
    )
    cache_gb: float = setting(20.0, "the disk budget of the feature cache", least=0)


@dataclass(frozen=True)
class TrainSettings(Settings):
    steps: int | None = setting(None, "optimizer steps", least=1)
    global_batch: int | None = setting(None, "sequences per step, over all processes", least=1)
    micro_batch: int = setting(4, "the most sequences in one forward pass", least=1)
    anchors: int | None = setting(None, "blocks per sequence", least=1)
    learning_rate: float | None = setting(None, "the peak rate", above=0)
    loss_vocabulary: int | None = setting(
        None, "how many of the commonest tokens the loss covers", least=2
    )
    seed: int | None = setting(None, "0 by default", least=0, most=2**63 - 1)
    activation_checkpointing: bool = setting(False, "recompute the draft's layers to save memory")
    checkpoint_every: int | None = setting(
        None, "steps between checkpoints, each with a validation", least=1
    )
    keep_checkpoints: int = setting(3, "how many of the last checkpoints stay", least=2)


@dataclass(frozen=True)
class QuantSettings(Settings):
    emulate: bool = setting(False, "run a low precision's arithmetic without its hardware")
    kernels: Library | None = setting(None, "by default the first that is installed and fits")
    unquantized_layers: list[str] | None = setting(
        None, "layers that a low precision leaves alone, such as fc, down_proj or layers.4"
    )
    unquantized_finish: float = setting(
        0.0,
        "the share of the steps, at the end, that a low precision leaves alone",
        least=0,
        most=0.5,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.emulate and self.kernels:
            raise InputError("--emulate runs no kernels. Remove it, or --kernels.")


@dataclass(frozen=True)
class TrackSettings(Settings):
    log_every: int = setting(1, "steps between lines of metrics.jsonl", least=1)
    track: list[Literal["wandb", "tensorboard"]] | None = setting(None, "also log to these")
    wandb_project: str = setting("blockdraft", "the wandb project")


@dataclass(frozen=True)
class Selection(Settings):
    draft: str | None = setting(None, "the draft: a hub name or a folder")
    run: str | None = setting(None, "take this run folder's draft and held-out prompts")
    prompts: list[str] | None = setting(None, "prompt files, each as FILE or NAME=FILE")
    limit: int | None = setting(None, "use only the first prompts of each domain", least=1)
    group_by: str | None = setting(
        None, "split each file into domains by this field or dotted path"
    )
    all_turns: bool = setting(False, "use every assistant turn, and not one of each record")
    json: str | None = setting(None, "write the results to this file too")


@dataclass(frozen=True)
class ReportSettings(Settings):
    show_answers: int = setting(
        0,
        "put this many answers of each domain, with their prompts, in the report",
        least=0,
        most=100,
    )


@dataclass(frozen=True)
class PageSettings(Settings):
    results: list[str] | None = setting(None, "run folders or files of eval --json, as [NAME=]PATH")
    html: str | None = setting(None, "the page to write; report.html by default")


@dataclass(frozen=True)
class EvalSettings(Settings):
    estimate: bool = setting(False, "replay the answers that the files hold, with no decoding")
    html: str | None = setting(None, "write the report here; by default it goes beside --json")
    timed: int | None = setting(
        None, "time only this many prompts per file, and decode the rest in batches", least=0
    )
    engine: EngineName | None = setting(None, "draft and verify as this engine does by default")
    draft_tokens: int | None = setting(None, "guesses per block; by default all", least=1)
    batch_size: int | None = setting(None, "also time this many prompts at once", least=1)
    server: str | None = setting(None, "measure this running server instead, as http://HOST:PORT")
    server_model: str | None = setting(None, "the target's name there, if it serves several")
    concurrency: list[int] | None = setting(
        None,
        "requests at once to --server, one round for each; 1 4 16 by default",
        least=1,
        most=1024,
    )


@dataclass(frozen=True)
class GenerateSettings(Settings):
    prompt: str = setting("", "the user's message")
    draft: str | None = setting(None, "a hub name or a folder; without one, decode plainly")
    stop: list[str] | None = setting(None, "end the answer before this string; repeat it for more")
    chain: bool = setting(False, "verify the draft's own chain, as engines do: no tree, no copying")


@dataclass(frozen=True)
class ExportSettings(Settings):
    draft: str | None = setting(None, "the draft: a hub name or a folder")
    format: Format | None = setting(None, "an engine's format, or quantized weights")
    out: str | None = setting(None, "a new folder (for gguf, a file), or an earlier export")
    target: str | None = setting(None, "the draft's target, if it does not name one")


@dataclass(frozen=True)
class InspectSettings(Settings):
    source: str = setting("", "a source folder, a file or a hub dataset")
    limit: int | None = setting(None, "prompts to show: 3, or all with --json", least=1)
    json: bool = setting(False, """print one {"messages": [...]} per line""")
