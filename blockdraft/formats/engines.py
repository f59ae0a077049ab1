"""What each serving engine can run, and the command that starts it. Read from their sources."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from blockdraft.config import ExportFormat, Sampling
from blockdraft.draft.config import DraftConfig, MarkovConfig, SelectorConfig
from blockdraft.formats.gguf_file import ROPE_KEYS
from blockdraft.formats.speculators import has_late_state

# Targets are named by the model_type of their text model.
# transformers' classes for these hand the draft an embedding that is scaled already.
SCALED_IN_VLLM = ("gemma", "gemma2", "gemma3_text")
# SGLang undoes the scale of their embedding for a DFlash draft, but not for a DSpark one.
SCALED_IN_SGLANG = ("gemma4_text",)
# vLLM's own classes for these give no features, so transformers' classes run them.
BY_TRANSFORMERS_IN_VLLM = (*SCALED_IN_VLLM, "glm4", "glm4_moe")
CLOSED_OUTSIDE_VLLM = (
    *BY_TRANSFORMERS_IN_VLLM,
    "gpt2",
    "qwen2",
    "qwen2_5_vl_text",
    "llama4_text",
    "ministral3",
    "mistral4",
)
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
    samples_heads: bool = False  # otherwise its guesses are greedy at any temperature

    def sampling(self, asked: Sampling, config: DraftConfig) -> Sampling:
        """This engine's defaults, where the user has not chosen. No engine verifies "coupled"."""
        is_greedy = not (self.samples_heads and config.head)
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
        if config.architecture == "dspark" and config.softcap:
            return "final_logit_softcapping is set, which no engine applies to a DSpark draft"
        if config.own_mask and self.embedding_scale(pairing) != 1:
            return f"it scales a {pairing.family} target's embedding, but not mask_embedding.pt"
        return next(self.own_objections(config), None)

    def embedding_scale(self, pairing: Pairing) -> float:
        """What it multiplies the target's embedding by, whatever the draft's config says."""
        config = pairing.config
        is_scaled = self is VLLM and pairing.family in SCALED_IN_VLLM
        if self is SGLANG and config.architecture == "dspark":
            is_scaled = pairing.family in SCALED_IN_SGLANG
        return config.hidden_size**0.5 if is_scaled and not config.own_embedding else 1.0

    def reads_mask_file(self, config: DraftConfig) -> bool:
        return self.format != "gguf" and config.architecture != "dspark"

    def serves(self, format: str, pairing: Pairing) -> bool:
        """Whether a draft in this format needs no further export."""
        config = pairing.config
        if format == self.format:
            return True
        if config.own_mask and not self.reads_mask_file(config):
            return False
        # Engines apply it only before a selector. Without a head it changes no greedy guess.
        if config.architecture == "dspark" and config.output_multiplier != 1:
            return False
        is_scaled = config.input_embedding_scale != 1 or self.embedding_scale(pairing) != 1
        if self is SGLANG and format == "speculators":
            return config.architecture == "dspark" and not is_scaled
        return format in self.takes and not is_scaled


def markov_objections(config: DraftConfig) -> Iterator[str]:
    if isinstance(config.head, MarkovConfig) and config.head.kind != "vanilla":
        yield f"markov_head_type is {config.head.kind}, and it runs only vanilla"


def sglang_objections(config: DraftConfig) -> Iterator[str]:
    if config.draft_vocab_size:
        yield "draft_vocab_size is less than the target's, and it reads no d2t"
    if config.own_embedding:
        yield "the draft has an embed_tokens of its own, and it would use the target's"
    if config.own_lm_head and config.head:
        yield "the draft has an lm_head of its own, and it would use the target's"
    if config.own_mask and config.architecture == "dspark":
        yield "it reads no mask_embedding.pt for a DSpark draft"
    if config.rope_parameters.get("attention_factor") is not None:
        yield "rope_parameters has an attention_factor, which it does not read"


def llama_cpp_objections(config: DraftConfig) -> Iterator[str]:
    yield from markov_objections(config)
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
    if config.architecture != "dspark" and len(set(config.causal_layers())) > 1:
        return "is_causal differs between layers, and in this format it would make all causal"
    if config.own_embedding or (config.own_lm_head and not config.draft_vocab_size):
        return "the draft has an embed_tokens or lm_head of its own, and the format the target's"
    if config.own_mask:
        return "the draft has a mask_embedding.pt, and the format has no such file"
    if has_late_state(config):
        return "an rnn head's state would start at the anchor in this format, and after it here"
    return None


def method(config: DraftConfig) -> str:
    """Engines serve DFlash2 under DFlash's name."""
    return "dspark" if config.architecture == "dspark" else "dflash"


def as_argument(path: str) -> str:
    """So that no command takes it for a flag. No hub name starts with a dash."""
    return f"./{path}" if path.startswith("-") else path


def at_revision(pairing: Pairing) -> list[str]:
    return ["--revision", pairing.revision] if pairing.revision else []


def vllm_command(pairing: Pairing, draft: str) -> list[str]:
    words = ["vllm", "serve", pairing.target, *at_revision(pairing)]
    if pairing.family in BY_TRANSFORMERS_IN_VLLM:
        words += ["--model-impl", "transformers"]
    words += ["--spec-method", method(pairing.config), "--spec-model", draft]
    return [*words, "--spec-tokens", str(pairing.config.guesses)]


def sglang_command(pairing: Pairing, draft: str) -> list[str]:
    config = pairing.config
    words = ["python", "-m", "sglang.launch_server", "--model-path", pairing.target]
    words += [*at_revision(pairing), "--enable-metrics"]
    words += ["--speculative-algorithm", method(config).upper()]
    words += ["--speculative-draft-model-path", draft]
    if config.architecture == "dspark":  # it would take block_size for the count of guesses
        return [*words, "--speculative-dspark-block-size", str(config.guesses)]
    return [*words, "--speculative-num-draft-tokens", str(1 + config.guesses)]


def llama_cpp_command(pairing: Pairing, draft: str) -> list[str]:
    config = pairing.config
    words = ["llama-server", "-m", TARGET_GGUF, "--metrics", "-md", draft]
    words += ["--spec-type", f"draft-{method(config)}"]
    return [*words, "--spec-draft-n-max", str(config.guesses)]


def llama_cpp_cpu_command(pairing: Pairing, draft: str) -> list[str]:
    """A DSpark draft's probability comes from its confidence head."""
    config = pairing.config.with_guesses(min(CPU_GUESSES, pairing.config.guesses))
    words = llama_cpp_command(replace(pairing, config=config), draft)
    if isinstance(config.head, MarkovConfig) and not config.head.confidence:
        return words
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
    own_objections=markov_objections,
    command=vllm_command,
)
SGLANG = ServingEngine(
    title="SGLang 1.0",
    least_version="1.0.1, the oldest that was checked",
    format="sglang",
    takes=("draft", "vllm", "fp8", "nvfp4"),
    closed_families=(*CLOSED_OUTSIDE_VLLM, "minimax_m2", "granite"),
    own_objections=sglang_objections,
    command=sglang_command,
    samples_heads=True,
)
LLAMA_CPP = ServingEngine(
    title="llama.cpp",
    least_version="commit f5e6915c2, the oldest that was checked; build 9222 is too old",
    format="gguf",
    takes=(),
    closed_families=(*CLOSED_OUTSIDE_VLLM, "qwen3_vl_moe_text", "deepseek_v3", "phi3"),
    own_objections=llama_cpp_objections,
    command=llama_cpp_command,
)
ENGINES = {"vllm": VLLM, "sglang": SGLANG, "llama.cpp": LLAMA_CPP}
