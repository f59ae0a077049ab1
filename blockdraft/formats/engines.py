"""What each serving engine can run, and the command that starts it. Read from their sources."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from blockdraft.config import ExportFormat, Sampling
from blockdraft.draft.config import DraftConfig, SelectorConfig
from blockdraft.formats.gguf_file import ROPE_KEYS

# vLLM's own classes for these give no features, so transformers' classes run them. Those hand the
# draft an embedding that is scaled already.
SCALED_IN_VLLM = ("gemma", "gemma2", "gemma3_text")
OLDER_FAMILIES = ("gpt2", "qwen2", *SCALED_IN_VLLM)
TARGET_GGUF = "target.gguf"
# On a CPU every verified token takes time, so only a few likely guesses pay. Measured in llama.cpp.
CPU_GUESSES = 3
CPU_LEAST_PROBABILITY = 0.6


@dataclass(frozen=True)
class Pairing:
    """A draft's shape with its target."""

    config: DraftConfig
    target: str
    revision: str | None
    family: str | None  # the model_type of the text model, if known


@dataclass(frozen=True)
class ServingEngine:
    title: str
    least_version: str  # the oldest that our drafts were checked against
    format: ExportFormat  # of `export`
    takes: tuple[str, ...]  # formats that it loads, with "draft" for a run's own
    closed_families: tuple[str, ...]  # targets that it reads no features from
    own_objections: Callable[[DraftConfig], Iterator[str]]
    command: Callable[[Pairing, str], list[str]]
    samples_selector: bool = False  # otherwise its guesses are greedy at any temperature

    def sampling(self, asked: Sampling, config: DraftConfig) -> Sampling:
        """This engine's defaults, where the user has not chosen. No engine verifies "coupled"."""
        is_greedy = not (self.samples_selector and config.head)
        if asked.draft_temperature is None and is_greedy:
            asked = replace(asked, draft_temperature=0.0)
        return replace(asked, verify="tokenwise") if asked.verify == "coupled" else asked

    def objection(self, pairing: Pairing) -> str | None:
        """Why it cannot run the draft in any format, with the setting at fault."""
        config = pairing.config
        taps = list(config.target_layer_ids)
        if pairing.family in self.closed_families:
            return f"it reads no features from a target of model_type {pairing.family}"
        if max(taps) + 1 == config.num_target_layers:
            return "target_layer_ids has the last layer, which engines do not give normed"
        if taps != sorted(taps) and self.format != "gguf":
            return "target_layer_ids is not ascending, and it joins features in that order"
        return next(self.own_objections(config), None)

    def embedding_scale(self, pairing: Pairing) -> float:
        """What it multiplies the target's embedding by, whatever the draft's config says."""
        is_scaled = self is VLLM and pairing.family in SCALED_IN_VLLM
        return pairing.config.hidden_size**0.5 if is_scaled else 1.0

    def serves(self, format: str, pairing: Pairing) -> bool:
        """Whether a draft in this format needs no further export."""
        if format == self.format:
            return True
        is_scaled = pairing.config.input_embedding_scale != 1 or self.embedding_scale(pairing) != 1
        return format in self.takes and not is_scaled


def no_objections(config: DraftConfig) -> Iterator[str]:
    yield from ()


def llama_cpp_objections(config: DraftConfig) -> Iterator[str]:
    count = config.head.top_k if isinstance(config.head, SelectorConfig) else 0
    if config.hidden_size < count * (count + 1):
        yield f"a selector_top_k of {count} needs a hidden_size of {count * (count + 1)}"
    if config.attention_bias:
        yield "attention_bias is set, and it has no biases"
    if len(set(config.causal_layers())) > 1:
        yield "is_causal differs between layers, and it has one setting for all"
    rope = config.rope_parameters
    if rope["rope_type"] == "llama3" or set(rope) - set(ROPE_KEYS):
        yield "rope_parameters has more than a base, or a linear or YaRN factor"


def speculators_objection(config: DraftConfig) -> str | None:
    if config.softcap:
        return "final_logit_softcapping is set, and the format has no such key"
    if config.is_causal and not all(config.windows):
        return "is_causal is set, and the format's full layers attend both ways"
    return None


def as_argument(path: str) -> str:
    """So that no command takes it for a flag. No hub name starts with a dash."""
    return f"./{path}" if path.startswith("-") else path


def at_revision(pairing: Pairing) -> list[str]:
    return ["--revision", pairing.revision] if pairing.revision else []


def vllm_command(pairing: Pairing, draft: str) -> list[str]:
    words = ["vllm", "serve", pairing.target, *at_revision(pairing)]
    if pairing.family in SCALED_IN_VLLM:
        words += ["--model-impl", "transformers"]
    words += ["--spec-method", "dflash", "--spec-model", draft]
    return [*words, "--spec-tokens", str(pairing.config.guesses)]


def sglang_command(pairing: Pairing, draft: str) -> list[str]:
    words = ["python", "-m", "sglang.launch_server", "--model-path", pairing.target]
    words += [*at_revision(pairing), "--enable-metrics", "--speculative-algorithm", "DFLASH"]
    words += ["--speculative-draft-model-path", draft]
    return [*words, "--speculative-num-draft-tokens", str(1 + pairing.config.guesses)]


def llama_cpp_command(pairing: Pairing, draft: str) -> list[str]:
    words = ["llama-server", "-m", TARGET_GGUF, "--metrics", "-md", draft]
    guesses = str(pairing.config.guesses)
    return [*words, "--spec-type", "draft-dflash", "--spec-draft-n-max", guesses]


def llama_cpp_cpu_command(pairing: Pairing, draft: str) -> list[str]:
    config = pairing.config.with_guesses(min(CPU_GUESSES, pairing.config.guesses))
    words = llama_cpp_command(replace(pairing, config=config), draft)
    return [*words, "--spec-draft-p-min", str(CPU_LEAST_PROBABILITY)]


def shell_line(words: list[str]) -> str:
    """The draft "." becomes an absolute path, which an engine does not take for a hub name."""
    return " ".join('"$PWD"' if word == "." else shlex.quote(word) for word in words)


VLLM = ServingEngine(
    title="vLLM 0.35",
    least_version="0.35.0, the oldest that was checked",
    format="vllm",
    takes=("draft", "sglang", "speculators", "fp8", "nvfp4"),
    closed_families=("gpt2",),
    own_objections=no_objections,
    command=vllm_command,
)
SGLANG = ServingEngine(
    title="SGLang 1.0",
    least_version="1.0.1, the oldest that was checked",
    format="sglang",
    takes=("draft", "vllm", "fp8", "nvfp4"),
    closed_families=OLDER_FAMILIES,
    own_objections=no_objections,
    command=sglang_command,
    samples_selector=True,
)
LLAMA_CPP = ServingEngine(
    title="llama.cpp",
    least_version="commit f5e6915c2, the oldest that was checked; build 9222 is too old",
    format="gguf",
    takes=(),
    closed_families=OLDER_FAMILIES,
    own_objections=llama_cpp_objections,
    command=llama_cpp_command,
)
ENGINES = {"vllm": VLLM, "sglang": SGLANG, "llama.cpp": LLAMA_CPP}
