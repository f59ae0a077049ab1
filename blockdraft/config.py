"""Typed settings. Each field is a flag and a YAML key; None means "derive it"."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, TypeVar, cast, get_args

from blockdraft.errors import InputError

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MINUTES = 15.0
DEFAULT_NEW_TOKENS = 128
DEFAULT_LENGTH = 4096
DEFAULT_CONCURRENCY = (1, 4, 16)  # of eval --server
DEFAULT_PAGE = "report.html"
INSPECT_LIMIT = 3
CHECK_LIMIT = 8  # prompts of each domain
CHECK_TEMPERATURE = 0.8  # where the user's own sampling is greedy
DEFAULT_LEARN_GB = 20.0
INIT_LEARNING_RATE_FACTOR = 0.5  # under --init and in later rounds, against a new draft
AHEAD_GB = 2  # of features that one process has asked a server for, and not yet used

LARGEST_FLOAT = 1e30  # so that minutes as seconds, or GB as bytes, are finite even in fp32

REQUIRED = "required"  # in the help, in place of a default
ALLOW_PICKLE = "load a draft's mask_embedding.pt, which is a pickle; only for a draft you trust"

Precision = Literal["auto", "fp32", "bf16", "fp8", "mxfp8", "nvfp4", "fp8-nvfp4"]
LOW_PRECISIONS = get_args(Precision)[3:]
Library = Literal["transformer-engine", "torchao"]
Storage = Literal["fp8", "nvfp4"]
ExportFormat = Literal["vllm", "sglang", "speculators", "gguf", "fp8", "nvfp4"]
EngineName = Literal["vllm", "sglang", "llama.cpp"]
Architecture = Literal["dflash", "dflash2", "dspark"]
CheckpointLayout = Literal["auto", "single", "sharded"]
CodeRequests = Literal["auto", "assistant", "short"]
Verify = Literal["coupled", "rejection", "tokenwise"]


@dataclass(frozen=True)
class DeviceDefaults:
    """The defaults that differ between a CPU and a GPU. Both the code and the help read them."""

    max_new_tokens: int  # of prepare
    batch_size: int  # of prepare
    block_size: int
    draft_window: int
    sample_from_anchor: bool  # of a DSpark draft
    global_batch: int
    anchors: int
    learning_rate: float
    loss_vocabulary: int
    recency_share: float
    context_share: float
    weight_decay: float
    feature_loss: float
    slot_decay: float
    checkpoint_every: int


CPU_DEFAULTS = DeviceDefaults(
    max_new_tokens=128,
    batch_size=96,
    block_size=8,
    draft_window=512,
    sample_from_anchor=False,
    global_batch=16,
    anchors=12,
    learning_rate=1.5e-3,
    loss_vocabulary=2048,
    recency_share=0.67,
    context_share=0.08,
    weight_decay=1.5,
    feature_loss=6.0,
    slot_decay=1.3,
    checkpoint_every=250,
)
GPU_DEFAULTS = DeviceDefaults(
    max_new_tokens=1024,
    batch_size=256,
    block_size=16,
    draft_window=0,
    sample_from_anchor=True,
    global_batch=32,
    anchors=128,
    learning_rate=1e-3,
    loss_vocabulary=32768,
    recency_share=0.0,
    context_share=1.0,
    weight_decay=0.05,
    feature_loss=0.0,
    slot_decay=1.0,
    checkpoint_every=500,
)


def defaults_for(on_gpu: bool) -> DeviceDefaults:
    return GPU_DEFAULTS if on_gpu else CPU_DEFAULTS


def by_device(name: str) -> str:
    """A field of `DeviceDefaults`, as the help states it."""
    return f"{getattr(CPU_DEFAULTS, name)} on a CPU, {getattr(GPU_DEFAULTS, name)} on a GPU"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting(default: Any, text: str, *, unset: str = "", **bounds: float) -> Any:
    """A field with its help text and its bounds: `least`, `above`, `most`.

    `unset` tells the user what a default of None comes to. Where the text or the default
    differs for one command, `usage.py` says so.
    """
    return field(default=default, metadata={"help": text, "unset": unset, **bounds})


def check_bounds(name: str, value: Any, bounds: Mapping[str, Any]) -> None:
    is_float = not isinstance(value, Integral)
    if is_float and not math.isfinite(value):
        rule = "a finite number"
    elif "least" in bounds and value < bounds["least"]:
        rule = f"at least {bounds['least']}"
    elif "above" in bounds and value <= bounds["above"]:
        rule = f"above {bounds['above']}"
    elif "most" in bounds and value > bounds["most"]:
        rule = f"at most {bounds['most']}"
    elif is_float and float(value) > LARGEST_FLOAT:
        rule = f"at most {LARGEST_FLOAT}"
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
                if isinstance(each, Real):  # numpy's scalars too
                    check_bounds(item.name, each, item.metadata)


def given(settings: Any, keys: type) -> dict[str, Any]:
    """The values that the user set, among the fields of `keys`."""
    values = {item.name: getattr(settings, item.name) for item in fields(keys)}
    return {key: value for key, value in values.items() if value is not None}


Group = TypeVar("Group", bound=Settings)


class Options:
    """A command's groups of settings, by type."""

    def __init__(self, groups: Iterable[Settings], from_file: Collection[str] = ()) -> None:
        self.groups = {type(group): group for group in groups}
        self.from_file = from_file  # the settings that --config gave, and no flag did

    def __getitem__(self, group: type[Group]) -> Group:
        return cast(Group, self.groups[group])


@dataclass(frozen=True)
class TargetSettings(Settings):
    target: str | None = setting(
        None,
        "the model to speed up: a Hugging Face name or a folder",
        unset="the one that the draft names",
    )
    precision: Precision = setting(
        "auto",
        "the dtype; auto is bf16 on a GPU and fp32 on a CPU. The formats below bf16 apply only "
        "to training a draft, and leave the target as under auto",
    )
    allow_pickle: bool = setting(False, ALLOW_PICKLE)


@dataclass(frozen=True)
class DeviceSettings(Settings):
    shard_target: bool = setting(
        False, "split the target's weights over all processes of `accelerate launch`"
    )
    memory_gb: float | None = setting(
        None,
        "the memory of each process, in GB; a job that is estimated to need more is refused",
        unset="the GPU's free memory, or the process's share of the RAM",
        above=0,
    )


@dataclass(frozen=True)
class RunSettings(Settings):
    out: str = setting(
        "runs/default",
        "the run folder, for data, checkpoints and the draft; repeat a command to continue in it",
    )
    data: list[str] | None = setting(
        None,
        "where the prompts come from: code folders, log files, Hugging Face datasets or "
        "prepared run folders",
        unset="Python's standard library",
    )
    init: str | None = setting(
        None,
        "fine-tune this draft, a Hugging Face name or a folder, and keep its shape",
        unset="a new draft",
    )
    mix: list[float] | None = setting(
        None,
        "a sampling weight for each entry of --data",
        unset="equal shares, but a small source's answers at most 4 times as often as the mean",
        above=0,
    )
    minutes: float | None = setting(
        None,
        "the time limit, not counting downloads, reading the sources or compiling",
        unset="no limit",
        above=0,
    )


@dataclass(frozen=True)
class PromptSettings(Settings):
    chat_template: str | None = setting(
        None,
        "a Jinja file, or `none` for raw text",
        unset="the one that the draft was trained with, or else the target's",
    )
    template_kwargs: dict[str, Any] | None = setting(
        None,
        'variables for the chat template, as JSON such as `{"enable_thinking": false}`',
        unset="those that the draft was trained with, if any",
    )
    max_length: int | None = setting(
        None,
        "the most tokens in a prompt and its answer together",
        unset="the target's context length",
        least=2,
    )
    max_new_tokens: int | None = setting(
        None, "the most tokens in a generated answer", unset=str(DEFAULT_NEW_TOKENS), least=1
    )


@dataclass(frozen=True)
class ColumnSettings(Settings):
    prompt_column: str | None = setting(
        None, "the column or field that holds the prompts", unset="detected"
    )
    answer_column: str | None = setting(
        None, "the column or field that holds the answers", unset="detected"
    )


@dataclass(frozen=True)
class CodeSettings(Settings):
    code_requests: CodeRequests | None = setting(
        None,
        "assistant makes instructions and edits from functions and git history; short makes "
        "tasks from Python's docstrings, and excerpts to continue; auto is short for Python's "
        "standard library and assistant for any other code",
        unset="auto, or what the run folder began with",
    )
    system_prompt: str | None = setting(
        None, "the system message of each request made from code", unset="none"
    )
    request_templates: str | None = setting(
        None,
        "a YAML list of requests as your clients word them, with placeholders such as {path} "
        "and {code}",
        unset="the built-in ones",
    )
    infill_share: float = setting(
        0.2,
        "the share of functions that give a fill-in-the-middle request, if the target's "
        "tokenizer has the tokens for it",
        least=0,
        most=1,
    )
    max_code_chars: int = setting(
        800, "the most characters of code that a request quotes", least=100, most=2**20
    )


@dataclass(frozen=True)
class Sampling(Settings):
    temperature: float = setting(0.0, "the sampling temperature; 0 is greedy", least=0)
    top_p: float = setting(
        1.0, "sample from the likeliest tokens up to this total probability", above=0, most=1
    )
    top_k: int = setting(0, "sample from this many of the likeliest tokens; 0 keeps all", least=0)
    verify: Verify = setting(
        "coupled",
        "how draft tokens are accepted. All rules keep the target's distribution. coupled also "
        "gives the same text for a seed with any draft or none; rejection is rejection sampling "
        "over a whole block, and tokenwise a token at a time, as in vLLM",
    )
    seed: int | None = setting(None, "the random seed", unset="0", least=0, most=2**63 - 1)
    min_p: float = setting(
        0.0, "drop tokens whose probability is under this share of the highest", least=0, most=1
    )
    repetition_penalty: float = setting(
        1.0, "penalize tokens of the prompt and the answer so far; 1 is no penalty", above=0
    )
    draft_temperature: float | None = setting(
        None,
        "the draft's own temperature, which affects acceptance but not the output distribution",
        unset="that of --temperature",
        least=0,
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
        "the size of the token tree that each target pass verifies",
        unset="the fastest size at each step; a chain with --verify rejection or tokenwise",
        least=1,
        most=64,
    )
    corpus: str | None = setting(
        None,
        "a run folder, in whose training answers n-grams are looked up too",
        unset="none, so n-gram lookup searches only the prompt and the answer so far",
    )
    generic: bool = setting(
        False, "run transformers' own layers, without fused projections or CUDA graphs"
    )


@dataclass(frozen=True)
class PrepareSettings(Settings):
    answers: Literal["regenerate", "keep"] = setting(
        "regenerate",
        "regenerate has the target answer each prompt; keep trains on the logged answers, which "
        "is right if this target wrote them",
    )
    max_prompts: int | None = setting(
        None,
        "the prompts to prepare, including those held out for validation",
        unset="as many as fit in --minutes, or else all",
        least=1,
    )
    batch_size: int | None = setting(
        None,
        "answers that each process generates, or requests from --server, at once",
        unset=by_device("batch_size"),
        least=1,
    )
    server: str | None = setting(
        None,
        "get the answers, and with --features server the features, from the vLLM or SGLang "
        "server at http://HOST:PORT; any key goes in BLOCKDRAFT_API_KEY",
        unset="the target runs in this process",
    )
    server_model: str | None = setting(
        None, "the target's name on --server", unset="the server's only model"
    )


@dataclass(frozen=True)
class DraftSettings(Settings):
    architecture: Architecture | None = setting(
        None,
        "dflash2 adds convolutions and a candidate selector to dflash; dspark adds a Markov head "
        "and a confidence head",
        unset="dflash2",
    )
    block_size: int | None = setting(
        None,
        "the tokens in a block: the last verified token, and the draft tokens that one draft "
        "pass proposes after it",
        unset=by_device("block_size"),
        least=2,
        most=64,
    )
    draft_layers: int | None = setting(
        None,
        "the draft's transformer layers",
        unset="1 on a CPU; on a GPU a sixth of the target's, from 1 to 5",
        least=1,
        most=64,
    )
    target_layer_ids: list[int] | None = setting(
        None,
        "the target layers whose hidden states the draft reads, counted from 0",
        unset="up to five, evenly spaced",
    )
    mask_token_id: int | None = setting(
        None,
        "the token that stands in a block's positions that are yet to be drafted",
        unset="the tokenizer's mask token, or else the embedding's first unused row, or else a "
        "special token that no chat holds, or else the last token",
        least=0,
    )
    draft_heads: int | None = setting(
        None, "the draft's attention heads", unset="the target's", least=1, most=1024
    )
    draft_kv_heads: int | None = setting(
        None,
        "the draft's key and value heads, which must divide its heads",
        unset="the target's, or the largest divisor of that which divides the draft's heads",
        least=1,
        most=1024,
    )
    draft_mlp_size: int | None = setting(
        None,
        "the inner width of the draft's MLP",
        unset="a quarter of the target's on a CPU, and all of it on a GPU",
        least=1,
        most=2**18,
    )
    draft_window: int | None = setting(
        None,
        "the draft reads only this many of the newest tokens, which bounds its time in a long "
        "context, and in most engines its KV cache; 0 reads all",
        unset=by_device("draft_window"),
        least=0,
        most=2**24,
    )
    sample_from_anchor: bool | None = setting(
        None,
        "whether a dspark block's first slot guesses too, so that it makes as many guesses as it "
        "has tokens",
        unset="false on a CPU, true on a GPU",
    )


@dataclass(frozen=True)
class FeatureSettings(Settings):
    features: Literal["auto", "live", "cache", "server"] = setting(
        "auto",
        "where training gets the target's hidden states and logits: live runs the target at "
        "each step, cache stores them on disk, and server asks --server, so that only the "
        "target's embedding and head are loaded; auto is live on a GPU, and caches what fits "
        "on a CPU",
    )
    cache_gb: float = setting(
        20.0,
        "the most disk space for the feature cache, in GB; under --features server, a value "
        f"below {AHEAD_GB} also bounds what each process asks for ahead",
        least=0,
    )
    # Where a command has these two in another group, they are the same flags.
    server: str | None = setting(
        None,
        "the vLLM or SGLang server of --features server, at http://HOST:PORT; any key goes in "
        "BLOCKDRAFT_API_KEY",
        unset="none",
    )
    server_model: str | None = setting(
        None, "the target's name on --server", unset="the server's only model"
    )


@dataclass(frozen=True)
class TrainSettings(Settings):
    steps: int | None = setting(
        None,
        "optimizer steps",
        unset="as many as fit in --minutes, or else about two epochs",
        least=1,
    )
    global_batch: int | None = setting(
        None, "sequences in each step, over all processes", unset=by_device("global_batch"), least=1
    )
    micro_batch: int = setting(
        4,
        "the most sequences in one forward pass; gradients accumulate up to --global-batch",
        least=1,
    )
    anchors: int | None = setting(
        None,
        "the positions in each sequence at which a block is trained",
        unset=by_device("anchors"),
        least=1,
    )
    learning_rate: float | None = setting(
        None,
        "the peak learning rate",
        unset=f"{by_device('learning_rate')}; times {INIT_LEARNING_RATE_FACTOR} with --init",
        above=0,
    )
    loss_vocabulary: int | None = setting(
        None,
        "compute the loss over only this many of the most frequent tokens",
        unset=by_device("loss_vocabulary"),
        least=2,
    )
    recency_share: float | None = setting(
        None,
        "the share of a new draft's first attention heads that start by reading the target's "
        "newest hidden state, rounded to whole key-value heads",
        unset=f"{by_device('recency_share')}; 0.0 with --init",
        least=0,
        most=1,
    )
    context_share: float | None = setting(
        None,
        "the share of the context that the draft reads in a training step, beside the positions "
        "just before each anchor; decoding reads all of it",
        unset=f"{by_device('context_share')}; 1.0 with --init",
        least=0,
        most=1,
    )
    weight_decay: float | None = setting(
        None,
        "how strongly the draft's matrices are pulled towards zero; a short run on few answers "
        "needs much more than a long one",
        unset=f"{by_device('weight_decay')}; 0.05 with --init",
        least=0,
        most=100,
    )
    feature_loss: float | None = setting(
        None,
        "the weight of a second loss, under which each slot also predicts the target's hidden "
        "state at the last of --target-layer-ids",
        unset=f"{by_device('feature_loss')}; 0.0 with --init",
        least=0,
        most=100,
    )
    slot_decay: float | None = setting(
        None,
        "how fast a guess's weight in the loss falls along the block: 1 as in the DFlash paper, "
        "and 0 not at all",
        unset=f"{by_device('slot_decay')}; 1.0 with --init",
        least=0,
        most=10,
    )
    seed: int | None = setting(None, "the random seed", unset="0", least=0, most=2**63 - 1)
    activation_checkpointing: bool = setting(
        False, "save memory by recomputing the draft's activations in the backward pass"
    )
    execution: Literal["auto", "compiled", "eager"] = setting(
        "auto",
        "compiled packs sequences into a few shapes and runs them under torch.compile; eager pads "
        "them and needs no compiler; auto is compiled on a GPU and eager on a CPU",
    )
    checkpoint_every: int | None = setting(
        None,
        "steps between checkpoints; each also runs a validation",
        unset=by_device("checkpoint_every"),
        least=1,
    )
    checkpoint_minutes: float = setting(
        10.0, "also save a checkpoint, without a validation, this long after the last", above=0
    )
    checkpoint_layout: CheckpointLayout = setting(
        "auto",
        "one file for each checkpoint, or a part from each process; auto shards a large "
        "checkpoint under FSDP2 or ZeRO, and one that the main process cannot hold",
    )
    keep_checkpoints: int = setting(3, "how many of the latest checkpoints to keep", least=2)


@dataclass(frozen=True)
class QuantSettings(Settings):
    emulate: bool = setting(
        False, "emulate an FP8 or FP4 --precision in plain torch, slowly, on any device"
    )
    kernels: Library | None = setting(
        None,
        "the library of FP8 and FP4 kernels",
        unset="torchao, or else transformer-engine: the first that is installed and runs",
    )
    unquantized_layers: list[str] | None = setting(
        None,
        "layers to leave unquantized, by a part of their name such as fc, down_proj or layers.4",
        unset="none",
    )
    unquantized_finish: float = setting(
        0.0, "the share of the steps, at the end of training, to run unquantized", least=0, most=0.5
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.emulate and self.kernels:
            raise InputError("--emulate runs no kernels. Remove it, or --kernels.")


@dataclass(frozen=True)
class TrackSettings(Settings):
    log_every: int = setting(1, "steps between lines of metrics.jsonl in the run folder", least=1)
    track: list[Literal["wandb", "tensorboard"]] | None = setting(
        None, "also send the metrics to these trackers", unset="none"
    )
    wandb_project: str = setting("blockdraft", "the project for --track wandb")


@dataclass(frozen=True)
class Selection(Settings):
    draft: str | None = setting(
        None, "the draft: a Hugging Face name, a folder or a GGUF file", unset="that of --run"
    )
    run: str | None = setting(
        None, "a run folder, whose draft and held-out prompts are used", unset="none"
    )
    prompts: list[str] | None = setting(
        None,
        "files of prompts, each as FILE or NAME=FILE. Each is a domain: a set of prompts with "
        "results of its own",
        unset="the held-out prompts of --run",
    )
    limit: int | None = setting(
        None, "use only this many prompts from the start of each domain", unset="all", least=1
    )
    sample: int | None = setting(
        None,
        "use only this many prompts of each domain, drawn by --seed from all over its file",
        unset="all",
        least=1,
    )
    group_by: str | None = setting(
        None,
        "split each file into domains by this field, or by a dotted path such as metadata.team",
        unset="one domain for each file",
    )
    all_turns: bool = setting(
        False, "make a prompt of every assistant turn, instead of one turn of each record"
    )
    json: str | None = setting(None, "also write the results to this JSON file", unset="none")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limit and self.sample:
            raise InputError("--limit takes the first prompts, and --sample any. Give only one.")


@dataclass(frozen=True)
class GroupSettings(Settings):
    group_by: str | None = setting(
        None,
        "split the results into domains by this field of the records, or by a dotted path such "
        "as metadata.team",
        unset="one domain for each entry of --data",
    )


@dataclass(frozen=True)
class ReportSettings(Settings):
    show_answers: int = setting(
        0,
        "show this many answers of each domain, with their prompts, in the HTML report",
        least=0,
        most=100,
    )


@dataclass(frozen=True)
class PageSettings(Settings):
    results: list[str] | None = setting(
        None, "run folders or files from `eval --json`, each as PATH or NAME=PATH"
    )
    html: str | None = setting(None, "the HTML file to write", unset=DEFAULT_PAGE)


@dataclass(frozen=True)
class EvalSettings(Settings):
    estimate: bool = setting(
        False, "estimate acceptance from the answers logged in the files, without decoding"
    )
    html: str | None = setting(
        None,
        "write the HTML report to this file",
        unset="beside the file of --json, if that is given",
    )
    timed: int | None = setting(
        None,
        "time only this many prompts of each domain, and decode the rest in batches",
        unset="all",
        least=0,
    )
    engine: EngineName | None = setting(
        None,
        "draft and verify as this engine does by default, to predict its acceptance",
        unset="none",
    )
    draft_tokens: int | None = setting(
        None,
        "the tokens that each draft pass proposes, like vLLM's num_speculative_tokens",
        unset="the draft's block size less 1",
        least=1,
    )
    batch_size: int | None = setting(
        None,
        "also measure throughput with this many prompts at once",
        unset="not measured",
        least=1,
    )
    server: str | None = setting(
        None,
        "measure the vLLM, SGLang or llama.cpp server at http://HOST:PORT, or with --estimate "
        "take the target's hidden states from it; any key goes in BLOCKDRAFT_API_KEY",
        unset="the target runs in this process",
    )
    server_model: str | None = setting(
        None, "the target's name on --server", unset="the server's only model"
    )
    concurrency: list[int] | None = setting(
        None,
        "concurrent requests to --server; each value is measured in turn",
        unset=" ".join(map(str, DEFAULT_CONCURRENCY)),
        least=1,
        most=1024,
    )


@dataclass(frozen=True)
class CompareSettings(Settings):
    against: str | None = setting(
        None, "the draft to beat, such as the one in service", unset=REQUIRED
    )
    estimate: bool = setting(
        False, "replay the answers logged in the files, instead of having the target answer anew"
    )
    gate: bool = setting(False, "exit with status 3 unless --draft wins")


@dataclass(frozen=True)
class GenerateSettings(Settings):
    prompt: str = setting("", "the user's message")
    draft: str | None = setting(
        None,
        "the draft: a Hugging Face name, a folder or a GGUF file",
        unset="none, so --target decodes without a draft",
    )
    stop: list[str] | None = setting(
        None, "end the answer before this string; repeat the flag for several", unset="none"
    )
    chain: bool = setting(
        False,
        "verify only the draft's best path, as serving engines do: no token tree and no n-gram "
        "lookup",
    )


@dataclass(frozen=True)
class ServeSettings(Settings):
    draft: str | None = setting(
        None,
        "the draft: a Hugging Face name, a folder or a GGUF file",
        unset="none, so guesses come from n-gram lookup and from predictions",
    )
    host: str = setting(
        "127.0.0.1", "the address to listen on; any but loopback needs a key in BLOCKDRAFT_API_KEY"
    )
    port: int = setting(8000, "the port; 0 picks a free one", least=0, most=65535)
    model_name: str | None = setting(
        None, "the name that clients give as `model`", unset="the target's"
    )
    learn: str | None = setting(
        None,
        "a run folder in which to store the served prompts and answers, and to train a draft on "
        "them while the server is idle",
        unset="nothing is stored",
    )
    learn_gb: float | None = setting(
        None,
        "the most disk space for the answers and features of --learn, in GB",
        unset=f"what the folder was last given, or else {DEFAULT_LEARN_GB:g}",
        above=0,
    )
    batch_size: int = setting(8, "the answers that are generated at once", least=1, most=1024)
    prefix_cache_gb: float = setting(
        2.0,
        "the memory, in GB, that keeps earlier prompts and answers for the requests that "
        "continue them; 0 turns it off",
        least=0,
    )
    max_queue: int = setting(
        64, "the answers that may wait for a place in the batch; more get status 429", least=0
    )
    max_body_mb: float = setting(
        4.0, "the size of a request's body, in MB; a larger one gets status 413", above=0
    )
    drain_seconds: int = setting(
        600, "how long open requests may take to finish after SIGTERM", least=0, most=10**6
    )
    allow_host: list[str] | None = setting(
        None,
        "further names by which clients may reach the server, such as a proxy's",
        unset="localhost; with another --host also this machine's name, and any IP address",
    )
    allow_origin: list[str] | None = setting(
        None, "web pages that may use the server, such as http://localhost:3000", unset="none"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.allow_host or ():
            if not re.fullmatch(r"[\w.-]+", name):
                raise InputError(f"--allow-host takes a name with no port, not {name:.80}.")
        for origin in self.allow_origin or ():
            if not re.fullmatch(r"[a-z][a-z\d+.-]*://[^/*\s]+", origin):
                raise InputError(
                    f"--allow-origin must be like http://localhost:3000, not {origin:.80}."
                )


@dataclass(frozen=True)
class ExportSettings(Settings):
    draft: str | None = setting(
        None, "the draft: a Hugging Face name, a folder or a GGUF file", unset=REQUIRED
    )
    format: ExportFormat | None = setting(
        None,
        "an engine's format, where gguf is for llama.cpp; or fp8 or nvfp4 for quantized weights",
        unset=REQUIRED,
    )
    out: str | None = setting(
        None, "a new folder (for gguf, a file), or an earlier export to replace", unset=REQUIRED
    )
    target: str | None = setting(
        None,
        "the model that the draft is for: a Hugging Face name or a folder",
        unset="the one that the draft names",
    )
    compact: bool = setting(
        False,
        "for gguf, the form that is fastest on a CPU: matrices in Q8_0, and an LM head of only "
        "the tokens that the draft was trained on",
    )
    allow_pickle: bool = setting(False, ALLOW_PICKLE)


@dataclass(frozen=True)
class ForecastSettings(Settings):
    data: list[str] | None = setting(
        None,
        "logs with the target's answers, or any other sources of `run`, each as SOURCE or "
        "NAME=SOURCE",
        unset=REQUIRED,
    )
    json: str | None = setting(None, "also write the results to this JSON file", unset="none")


@dataclass(frozen=True)
class InspectSettings(Settings):
    source: str = setting("", "a code folder, a log file or a Hugging Face dataset")
    limit: int | None = setting(
        None, "the conversations to show", unset=f"{INSPECT_LIMIT}, or all with --json", least=1
    )
    json: bool = setting(False, "print each conversation as one line of JSON, with its `messages`")


@dataclass(frozen=True)
class DoctorSettings(Settings):
    json: str | None = setting(None, "also write the results to this JSON file", unset="none")
