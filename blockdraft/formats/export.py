"""Write a draft for a serving engine, or refuse it.

An export replaces only an earlier export. In a folder, config.json is first replaced by a
placeholder and written last. So an interrupted export is known as ours, and nothing loads it.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from blockdraft.config import ExportFormat, Storage
from blockdraft.console import note
from blockdraft.draft.config import DraftConfig, check_shapes
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.files import (
    atomic,
    check_writable,
    has_keys,
    is_replaceable,
    read_json,
    remove_scratch,
    write_json,
)
from blockdraft.formats import dflash, gguf_file, mask_file, speculators, tables
from blockdraft.formats.card import FACTS, Card, is_card
from blockdraft.formats.card_page import PAGE, render, write_card, write_page
from blockdraft.formats.compressed import CompressedDraft, quantize
from blockdraft.formats.dflash import Origin
from blockdraft.formats.engines import (
    ENGINES,
    SGLANG,
    VLLM,
    Pairing,
    ServingEngine,
    llama_cpp_cpu_command,
    markov_objections,
    shell_line,
    speculators_objection,
)
from blockdraft.formats.reading import UNFINISHED, load_draft, locate_draft, read_config
from blockdraft.formats.scales import fold_scales
from blockdraft.target.loading import load_tokenizer, locate
from blockdraft.target.served import ServedTarget, served_config, served_shape
from blockdraft.target.weights import INDEX, WEIGHTS

MARK = {"exported_by": "blockdraft"}
CONFIG = "config.json"


class Exported(NamedTuple):
    size: int  # bytes of the file of weights
    command: str | None = None  # that serves it
    quantized: CompressedDraft | None = None


def is_run_draft(path: Path) -> bool:
    """Whether training writes its draft here, even if it has not done so yet."""
    run = path.parent
    has_settings = has_keys(run / "run.json", "format_version")
    has_checkpoints = any(run.glob("checkpoints/step-*.safetensors"))
    return path.name == "draft" and (has_settings or has_checkpoints)


def is_export_config(path: Path) -> bool:
    if not has_keys(path, *MARK):
        return False
    stored = read_json(path)
    if not MARK.items() <= stored.items():
        return False
    # Other libraries keep the mark when they save a model that began as an export. They do not
    # keep our own files.
    return (
        UNFINISHED in stored
        or dflash.is_shortlist(path.with_name(dflash.SHORTLIST))
        or is_card(path.with_name(FACTS))
    )


def is_export_mask(path: Path) -> bool:
    config = path.with_name(CONFIG)
    if not is_export_config(config):
        return False
    stored = read_json(config)
    return UNFINISHED in stored or mask_file.is_copied(path, stored)


def foreign_files(folder: Path) -> list[Path]:
    """What an export into this folder would replace, or be mixed up with, and did not write."""
    owners = {
        CONFIG: is_export_config,
        dflash.SHORTLIST: dflash.is_shortlist,
        FACTS: is_card,
        mask_file.NAME: is_export_mask,
    }
    foreign = [
        folder / name
        for name, is_ours in owners.items()
        if not is_replaceable(folder / name, is_ours)
    ]
    if not is_export_config(folder / CONFIG):
        foreign += sorted(folder.glob("*.safetensors"))
    if (folder / INDEX).exists():  # readers would follow it, and pass over our weights
        foreign.append(folder / INDEX)
    return foreign


def check_free(out: Path, source: str, format: ExportFormat) -> None:
    """Refuse an `out` where the export would replace anything but an earlier export."""
    if format == "gguf":
        check_writable(out, "--out")
        foreign = [] if is_replaceable(out, gguf_file.is_export) else [out]
    elif out.exists() and not out.is_dir():
        raise InputError(
            f"{out} is a file, and a {format} export is a folder. Choose another --out."
        )
    else:
        check_writable(out / WEIGHTS, "--out")
        foreign = foreign_files(out)
    if out.resolve() == Path(locate_draft(source, "--draft")):
        raise InputError(f"{out} is the draft itself, which would be lost. Choose another --out.")
    if foreign:
        raise InputError(
            f"{foreign[0]} is not from an earlier export, and would be lost. Choose another --out."
        )
    if is_run_draft(out.resolve()) or is_run_draft(out.parent.resolve() / out.name):
        raise InputError(f"{out} is where a run keeps its own draft. Choose another --out.")


def load_finite(source: str, allow_pickle: bool) -> Draft:
    draft = load_draft(source, allow_pickle=allow_pickle)
    for name, weight in draft.state_dict().items():
        if not weight.isfinite().all():
            raise InputError(f"{name} of {source} is not finite. Export another draft.")
    return draft


def target_tables(target: str) -> tuple[Tensor, Tensor]:
    """Its embedding and its LM head."""
    without_layers = ServedTarget(target, "fp32")
    return without_layers.embedding.cpu(), without_layers.lm_head_weight.cpu()


def export_draft(
    source: str,
    format: ExportFormat,
    out: Path,
    target: str | None = None,
    compact: bool = False,
    card: Card | None = None,
    allow_pickle: bool = False,
) -> Exported:
    """`card` stands in for the draft's own."""
    if compact and format != "gguf":
        raise InputError("--compact is only for --format gguf. Remove it.")
    check_free(out, source, format)
    config, origin = read_config(source, allow_pickle=allow_pickle)
    card = card or Card.read(source)
    if origin and not card.target:
        card = replace(card, target=origin.target.name, digest=origin.target.digest or None)
    if format == "fp8" or format == "nvfp4":
        return write_quantized(out, load_finite(source, allow_pickle), origin, card, format)

    target = target or card.target
    if target is None:
        raise InputError(f"The draft {source} does not name its target. Give --target.")
    target = locate(target, "--target")
    shape = served_shape(target)
    check_shapes(source, config, target, shape)
    config = replace(config, num_target_layers=shape.layers)
    if target != card.target:
        card = replace(card, **Card.target_facts(target), digest=None)
    elif not card.family:
        card = replace(card, **Card.target_facts(target))

    draft = load_finite(source, allow_pickle)
    draft.config = config
    if config.own_embedding or (config.own_lm_head and not config.draft_vocab_size):
        tables.drop_copies(draft, *target_tables(target))
    pairing = card.pairing(draft.config)
    engine = engine_for(format, config)
    if objection := format_objection(format, engine, pairing):
        raise InputError(
            f"{engine.title} cannot run {source} as {format}: {objection}. "
            "Choose another --format, or train with other settings."
        )
    if config.own_mask and not engine.reads_mask_file(config):
        embedding, _ = target_tables(target)
        tables.embed_mask(draft, embedding)
    if format == "gguf":
        file = write_gguf(out, draft, origin, card, compact)
    else:
        file = write_folder(out, draft, origin, card, format)
    command = llama_cpp_cpu_command if compact else engine.command
    return Exported(file.stat().st_size, shell_line(command(pairing, str(out.absolute()))))


def engine_for(format: ExportFormat, config: DraftConfig) -> ServingEngine:
    """vLLM serves the formats that are not an engine's own, unless it lacks the draft's head."""
    if format == "speculators" and any(markov_objections(config)):
        return SGLANG
    return next((engine for engine in ENGINES.values() if engine.format == format), VLLM)


def format_objection(format: ExportFormat, engine: ServingEngine, pairing: Pairing) -> str | None:
    if format != "speculators":
        return engine.objection(pairing)
    if engine.embedding_scale(pairing) != 1:
        return f"a target of model_type {pairing.family} needs --format {engine.format}"
    return engine.objection(pairing) or speculators_objection(pairing.config)


def shorten_head(draft: Draft, target: str) -> Tensor | None:
    """Cut the LM head to the shortlist.

    A draft with rows of its own for each guess gets a reduced vocabulary. Any other stays as it is,
    and the result is the shortlist's rows of the target's head.
    """
    if not draft.shortlist:
        whose = "its own" if draft.config.own_lm_head else "the target's whole"
        note(f"This draft has no shortlist, so it keeps using {whose} LM head.")
        return None
    lm_head = target_tables(target)[1] if draft.lm_head is None else draft.lm_head.weight
    if not draft.config.own_lm_head and draft.config.architecture != "dspark":
        return lm_head[draft.shortlist]
    if draft.config.architecture == "dflash2":
        note("A DFlash2 draft's own LM head keeps all its rows.")
        return None
    tokens = torch.tensor(draft.shortlist)
    tokens = tokens[draft.rows_of(tokens) >= 0]
    if len(tokens):
        tables.reduce_vocabulary(draft, tokens, lm_head)
    return None


def write_gguf(out: Path, draft: Draft, origin: Origin | None, card: Card, compact: bool) -> Path:
    target = card.pairing(draft.config).target
    rope = getattr(served_config(target).get_text_config(), "rope_parameters", None) or {}
    own_keys = dflash.own_keys(origin)
    own_keys["card"] = card.to_json()
    own_keys["num_target_layers"] = draft.config.num_target_layers
    if draft.config.architecture == "dspark":  # to which llama.cpp applies no multiplier
        fold_scales(draft, 1.0)
    head_rows = shorten_head(draft, target) if compact else None
    remove_scratch(out.parent, out.name)
    has_mrope = "mrope_section" in rope
    page = render(card, draft.config, "gguf", f"./{out.name}")
    tokenizer = load_tokenizer(target)
    gguf_file.write(out, draft, tokenizer, has_mrope, own_keys, compact, head_rows, page)
    beside = out.with_name(f"{out.name}.md")
    remove_scratch(beside.parent, beside.name)
    write_page(beside, page)
    return out


def write_quantized(
    out: Path, draft: Draft, origin: Origin | None, card: Card, storage: Storage
) -> Exported:
    compressed = quantize(draft, storage)
    stored = dflash.stored_config(draft, origin)
    stored["quantization_config"] = compressed.stated
    write_files(out, compressed.tensors, draft, stored, card, draft.config, storage)
    return Exported((out / WEIGHTS).stat().st_size, quantized=compressed)


def write_folder(
    out: Path, draft: Draft, origin: Origin | None, card: Card, format: ExportFormat
) -> Path:
    pairing = card.pairing(draft.config)
    scale = engine_for(format, draft.config).embedding_scale(pairing)
    fold_scales(draft, scale)
    stored = dflash.stored_config(draft, None)
    tensors = dflash.stored_tensors(draft)
    if format == "speculators":
        tensors = speculators.tensors(draft)
        dtype = stored["dtype"]
        architectures = served_config(pairing.target).architectures or []
        stored = speculators.to_json(draft.config, pairing.target, architectures)
        stored["dtype"] = dtype
    if scale != 1:
        stored[dflash.IMPLIED_SCALE] = scale
    stored |= dflash.own_keys(origin)
    config = replace(draft.config, input_embedding_scale=scale)
    write_files(out, tensors, draft, stored, card, config, format)
    return out / WEIGHTS


def write_files(
    out: Path,
    tensors: dict[str, Tensor],
    draft: Draft,
    stored_config: dict[str, Any],
    card: Card,
    config: DraftConfig,
    format: ExportFormat,
) -> None:
    for name in (CONFIG, WEIGHTS, dflash.SHORTLIST, FACTS, PAGE, mask_file.NAME):
        remove_scratch(out, name)
    with atomic(out / WEIGHTS) as scratch:
        save_file(tensors, scratch, metadata={"format": "pt"})
        # Only now, so that an earlier export outlives a failure of the one long write.
        write_json(out / CONFIG, MARK | {UNFINISHED: True})
    (out / mask_file.NAME).unlink(missing_ok=True)  # an earlier export's
    stored_config = stored_config | mask_file.write(out, draft)
    dflash.write_shortlist(out, draft.shortlist)
    write_card(out, card, config, format)
    write_json(out / CONFIG, stored_config | MARK)
