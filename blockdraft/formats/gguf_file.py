"""A draft as llama.cpp's `dflash` architecture, which DFlash2 and DSpark share."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from torch.nn.functional import pad

from blockdraft.draft.config import MarkovConfig
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError, first_line
from blockdraft.files import atomic
from blockdraft.formats import tables
from blockdraft.formats.dflash import CLASS_NAMES, DFLASH2_KEYS, config_to_json, stored_tensors
from blockdraft.formats.dspark import CONFIDENCE

ARCHITECTURE = "dflash"
OWN_KEY = "blockdraft.json"  # what a folder holds beside the draft
MASK_KEY, TOKENS_KEY = "tokenizer.ggml.mask_token_id", "tokenizer.ggml.tokens"
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "hidden_act": "hidden_activation",
    "attention_value_scale": "attention.value_scale",
    "block_size": "block_size",
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    **{key: key for key in DFLASH2_KEYS},
}
FLOATS = ("rms_norm_eps", "input_embedding_scale", "output_multiplier", "final_logit_softcapping")
ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
# Keys by which llama.cpp would compute another network.
FOREIGN_KEYS = (
    "attention.scale",
    "attention.rope_pattern",
    "attention.kv_lora_rank",
    "hyper_connection.count",
)
HEAD_ROWS = "output.weight"  # an LM head of the draft's own
HEAD_TOKENS = "d2t"  # its rows' token ids, where a folder has offsets
TENSORS = {
    "fc.weight": "fc.weight",
    "hidden_norm.weight": "enc.output_norm.weight",
    "norm.weight": "output_norm.weight",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
    "markov_head.markov_w1.weight": "markov_w1.weight",
    "markov_head.markov_w2.weight": "markov_w2.weight",
    "markov_head.joint_proj.weight": "joint_proj.weight",
    "markov_head.joint_proj.bias": "joint_proj.bias",
    CONFIDENCE: "conf_proj.weight",
    "confidence_head.proj.bias": "conf_proj.bias",
    tables.EMBEDDING: "token_embd.weight",
    tables.LM_HEAD: HEAD_ROWS,
}
LAYER_TENSORS = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    **{f"self_attn.{part}_proj.weight": f"attn_{part}.weight" for part in "qkv"},
    **{f"self_attn.{part}_norm.weight": f"attn_{part}_norm.weight" for part in "qk"},
    **{f"mlp.{part}_proj.weight": f"ffn_{part}.weight" for part in ("gate", "up", "down")},
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj.weight",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj.weight",
}
BF16 = gguf.GGMLQuantizationType.BF16
F32 = gguf.GGMLQuantizationType.F32
I64 = gguf.GGMLQuantizationType.I64
Q8_0 = gguf.GGMLQuantizationType.Q8_0
Q8_0_BLOCK, _ = gguf.GGML_QUANT_SIZES[Q8_0]


def tensor_names(layers: int) -> dict[str, str]:
    """From our names to llama.cpp's."""
    names = dict(TENSORS)
    for layer in range(layers):
        for ours, theirs in LAYER_TENSORS.items():
            names[f"layers.{layer}.{ours}"] = f"blk.{layer}.{theirs}"
    return names


def metadata(draft: Draft, has_mrope: bool) -> dict[str, Any]:
    config = draft.config
    stored = config_to_json(config)
    keys = stored | stored["dflash_config"]
    # GGUF is typed, and a config may give a float as an integer.
    for key in FLOATS:
        if keys[key] is not None:
            keys[key] = float(keys[key])
    values = {theirs: keys.get(ours) for ours, theirs in KEYS.items()}
    for key, value in config.rope_parameters.items():
        if key in ("rope_theta", "factor"):
            values[ROPE_KEYS[key]] = float(value)
        elif value != "default":
            values[ROPE_KEYS[key]] = value
    values["attention.value_length"] = config.head_dim
    values["attention.causal"] = any(config.causal_layers())
    values["target_layers"] = [tap + 1 for tap in config.target_layer_ids]
    if isinstance(config.head, MarkovConfig):
        values["sample_from_anchor"] = config.sample_from_anchor
        values["has_confidence_head"] = config.head.confidence is not None
    if any(config.windows):
        values["attention.sliding_window_pattern"] = [bool(window) for window in config.windows]
    if has_mrope:  # the target's positions have four parts, and the draft rotates by the first
        values["rope.dimension_sections"] = [config.head_dim // 2, 0, 0, 0]
    return {f"{ARCHITECTURE}.{key}": value for key, value in values.items() if value is not None}


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, size: int) -> None:
    """llama.cpp splits text with the target's own file, so no rules for that are written."""
    tokens = {i: token for token, i in tokenizer.get_vocab().items()}
    kinds = dict.fromkeys(tokens, gguf.TokenType.NORMAL)
    for i, token in tokenizer.added_tokens_decoder.items():
        kinds[i] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    merges = [] if model.get("byte_fallback") else model.get("merges")
    writer.add_tokenizer_model("gpt2" if merges else "llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_list([tokens.get(i, f"[PAD{i}]") for i in range(size)])
    writer.add_token_types([kinds.get(i, gguf.TokenType.UNUSED) for i in range(size)])
    if merges:
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    if tokenizer.eos_token_id is not None:
        writer.add_eos_token_id(tokenizer.eos_token_id)


def stored_type(name: str, tensor: Tensor, compact: bool) -> gguf.GGMLQuantizationType:
    """llama.cpp needs all but matrices in fp32."""
    if tensor.ndim != 2:
        return F32
    if not compact:
        return BF16 if tensor.dtype == torch.bfloat16 else F32
    # llama.cpp rounds a matrix's input to its type, and features have outliers that need bf16.
    if name in ("fc.weight", TENSORS[CONFIDENCE]) or tensor.shape[1] % Q8_0_BLOCK:
        return BF16
    return Q8_0


def written_tensors(draft: Draft) -> dict[str, Tensor]:
    """All but `d2t`, under llama.cpp's names."""
    tensors = stored_tensors(draft)
    tensors.pop("d2t", None)
    head = draft.config.head
    if isinstance(head, MarkovConfig) and head.confidence == "hidden":
        # llama.cpp's confidence head always reads the token before too.
        tensors[CONFIDENCE] = pad(tensors[CONFIDENCE], (0, head.rank))
    names = tensor_names(len(draft.layers))
    return {names[name]: tensor for name, tensor in tensors.items()}


def write(
    path: Path,
    draft: Draft,
    tokenizer: Any,
    has_mrope: bool,
    own: dict[str, Any],
    compact: bool = False,
    head_rows: Tensor | None = None,
    description: str = "",
) -> None:
    """`head_rows` are the shortlist's rows of the target's LM head, to use in place of it."""
    own = own | {"shortlist": draft.shortlist}
    if compact:
        own["compact"] = True
    if draft.config.own_lm_head:
        own["has_lm_head"] = True
    if isinstance(head := draft.config.head, MarkovConfig) and head.confidence == "hidden":
        own["confidence_head_with_markov"] = False
    tensors = written_tensors(draft)
    head_tokens = None if draft.d2t is None else tables.vocabulary(draft)
    if head_rows is not None:
        tensors[HEAD_ROWS] = head_rows
        head_tokens = torch.tensor(draft.shortlist)
    with atomic(path) as scratch:
        writer = gguf.GGUFWriter(scratch, ARCHITECTURE)
        for key, value in metadata(draft, has_mrope).items():
            if type(value) is int:
                writer.add_uint32(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.add_string(OWN_KEY, json.dumps(own))
        writer.add_description(description)
        add_vocabulary(writer, tokenizer, draft.config.vocab_size)
        writer.add_mask_token_id(draft.config.mask_token_id)
        for name, tensor in tensors.items():
            kind = stored_type(name, tensor, compact)
            values = gguf.quants.quantize(tensor.float().numpy(), kind)
            writer.add_tensor(name, values, raw_dtype=kind)
        if head_tokens is not None:
            writer.add_tensor(HEAD_TOKENS, head_tokens.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


@lru_cache(maxsize=1)
def parsed(path: Path, _version: tuple[int, int]) -> gguf.GGUFReader:
    """A large vocabulary takes seconds to parse, and a command asks more than once."""
    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Restore the file.") from error


def opened(path: Path) -> gguf.GGUFReader:
    return parsed(path, (path.stat().st_ino, path.stat().st_mtime_ns))


def is_compact(path: Path) -> bool:
    """Whether it began as an export with --compact."""
    return bool(read_keys(path).get("compact"))


def is_export(path: Path) -> bool:
    """Whether `export` wrote this file. llama.cpp keeps our key in a copy that it quantizes."""
    if not is_gguf(path):
        return False
    try:
        reader = opened(path)
        types = {tensor.tensor_type for tensor in reader.tensors}
        if OWN_KEY not in reader.fields:
            return False
        return types <= {BF16, F32, I64} or (types <= {BF16, F32, Q8_0, I64} and is_compact(path))
    except InputError:
        return False


def part_keys(path: Path) -> dict[str, Any]:
    """What llama.cpp learns from the tensors that a file has."""
    shapes = {each.name: each.shape.tolist() for each in opened(path).tensors}  # [in, out]
    keys: dict[str, Any] = {
        "has_embed_tokens": TENSORS[tables.EMBEDDING] in shapes,
        "has_lm_head": HEAD_ROWS in shapes,
        "draft_vocab_size": shapes[HEAD_TOKENS][0] if HEAD_TOKENS in shapes else None,
    }
    if "markov_w1.weight" in shapes:
        keys["architectures"] = [CLASS_NAMES["dspark"]]
        keys["markov_rank"] = shapes["markov_w1.weight"][0]
        keys["markov_head_type"] = "rnn" if "joint_proj.weight" in shapes else "vanilla"
        keys["enable_confidence_head"] = TENSORS[CONFIDENCE] in shapes
        keys["confidence_head_with_markov"] = True
    return keys


def read_keys(path: Path) -> dict[str, Any]:
    """As the config.json of a DFlash checkpoint would have them."""
    stored = opened(path).fields

    def get(key: str, prefix: str = f"{ARCHITECTURE}.") -> Any:
        value = stored[prefix + key].contents() if prefix + key in stored else None
        # Stored as fp32, 1e-6 would come back as 9.999999974752427e-07.
        return float(f"{value:.7g}") if isinstance(value, float) else value

    kind = get("general.architecture", prefix="")
    if kind != ARCHITECTURE or TOKENS_KEY not in stored:
        raise InputError(f"{path} holds a {kind} model. Name a DFlash draft with its vocabulary.")
    keys = {ours: get(theirs) for ours, theirs in KEYS.items() if get(theirs) is not None}
    rope = {ours: get(theirs) for ours, theirs in ROPE_KEYS.items() if get(theirs) is not None}
    for name in stored:
        key = name.removeprefix(f"{ARCHITECTURE}.")
        is_rope = key.startswith("rope.scaling.") and key != "rope.scaling.finetuned"
        if key in FOREIGN_KEYS or (is_rope and key not in ROPE_KEYS.values()):
            raise InputError(
                f"{path} has {name}, which blockdraft does not apply. Use a draft without it."
            )
    pattern = get("attention.sliding_window_pattern") or [False] * keys.get("num_hidden_layers", 0)
    if (rotated := get("rope.dimension_count")) and "head_dim" in keys:
        keys["partial_rotary_factor"] = rotated / keys["head_dim"]
    keys |= {
        "architectures": [CLASS_NAMES["dflash2" if "selector_rank" in keys else "dflash"]],
        "vocab_size": len(stored[TOKENS_KEY].data),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in pattern],
        "use_sliding_window": any(pattern),
        "is_causal": bool(get("attention.causal")),
        "rope_parameters": rope,
        "mask_token_id": get(MASK_KEY, prefix=""),
        "target_layer_ids": [tap - 1 for tap in get("target_layers") or ()] or None,
        "sample_from_anchor": get("sample_from_anchor"),
    }
    keys |= part_keys(path)
    try:
        own = {**json.loads(get(OWN_KEY, prefix="") or "{}")}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged at {OWN_KEY}. Restore the file.") from error
    if own.get("compact") and not own.get("has_lm_head"):  # its head is a part of the target's
        keys |= {"has_lm_head": False, "draft_vocab_size": None}
    return keys | own


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Quantized tensors are dequantized."""
    keys = read_keys(path)
    stored = opened(path).tensors
    if not keys["has_lm_head"]:
        stored = [each for each in stored if each.name not in (HEAD_ROWS, HEAD_TOKENS)]
    names = {theirs: ours for ours, theirs in tensor_names(len(stored)).items()}
    matrix_types = {each.tensor_type for each in stored if len(each.shape) == 2}
    dtype = torch.bfloat16 if matrix_types == {BF16} else torch.float32
    tensors = {}
    for each in stored:
        if each.name == HEAD_TOKENS:
            tokens = torch.tensor(each.data).flatten()
            tensors["d2t"] = tokens - torch.arange(len(tokens))
            continue
        try:
            values = gguf.quants.dequantize(each.data, each.tensor_type)
        except NotImplementedError as error:
            raise InputError(
                f"{path} holds {each.name} as {each.tensor_type.name}. Use a draft in bf16."
            ) from error
        tensors[names.get(each.name, each.name)] = torch.tensor(values).to(dtype)
    if CONFIDENCE in tensors:
        weight = tensors[CONFIDENCE].reshape(1, -1)
        width = None if keys.get("confidence_head_with_markov") else keys.get("hidden_size")
        tensors[CONFIDENCE] = weight[:, :width].contiguous()
    return tensors
