"""Write a draft for an engine, or refuse it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from blockdraft.config import Format
from blockdraft.draft.config import check_shapes
from blockdraft.draft.network import Draft
from blockdraft.draft.roles import Role
from blockdraft.errors import InputError
from blockdraft.files import check_writable, read_json
from blockdraft.formats import dflash, gguf_file, speculators
from blockdraft.formats.card import Card
from blockdraft.formats.compressed import Quantized, quantize
from blockdraft.formats.engines import ENGINES, VLLM, Engine, shell_line, speculators_objection
from blockdraft.formats.reading import load_draft, locate_draft, read_config
from blockdraft.target.loading import load_config, load_shape, load_tokenizer, locate
from blockdraft.target.weights import WEIGHTS

MARK = {"exported_by": "blockdraft"}


class Exported(NamedTuple):
    size: int  # bytes of the file of weights
    command: str | None = None  # that serves it
    quantized: Quantized | None = None


def check_free(out: Path, source: str, format: Format) -> None:
    """An export replaces an earlier export, and no other model."""
    if format == "gguf":
        check_writable(out, "--out")
        is_taken = out.exists()
        is_export = gguf_file.is_gguf(out) and gguf_file.OWN_KEY in gguf_file.opened(out).fields
    else:
        check_writable(out / WEIGHTS, "--out")
        config = out / "config.json"
        is_taken = config.exists() or any(out.glob("*.safetensors"))
        is_export = config.exists() and MARK.items() <= read_json(config).items()
    if is_taken and (not is_export or out.resolve() == Path(locate_draft(source, "--draft"))):
        raise InputError(f"{out} holds what would be lost. Choose another --out.")


def fold_scales(draft: Draft, embedding_scale: float) -> None:
    """Move into the weights the two scales that not every engine reads.

    Every reader of the residual stream is a norm, so the stream may be scaled as a whole.
    """
    config = draft.config
    for weight in draft.parameters_with(Role.OUTPUT_PROJECTION).values():
        weight.mul_(embedding_scale / config.input_embedding_scale)
    draft.norm.weight.mul_(config.output_multiplier)
    for weight in draft.parameters_with(Role.HEAD_PROJECTION).values():
        weight.div_(config.output_multiplier)
    draft.config = replace(config, input_embedding_scale=1.0, output_multiplier=1.0)


def load_finite(source: str) -> Draft:
    draft = load_draft(source)
    if broken := [name for name, w in draft.named_parameters() if not w.isfinite().all()]:
        raise InputError(f"{broken[0]} of {source} is not finite. Export another draft.")
    return draft


def export_draft(source: str, format: Format, out: Path, target: str | None = None) -> Exported:
    check_free(out, source, format)
    (config, origin), card = read_config(source), Card.read(source)
    if origin and not card.target:
        card = replace(card, target=origin.target.name, digest=origin.target.digest or None)
    if format == "fp8" or format == "nvfp4":
        draft = load_finite(source)
        quantized = quantize(draft, format)
        stored = dflash.stored_config(draft, origin) | {"quantization_config": quantized.stated}
        dflash.write(out, draft, quantized.tensors, stored | MARK)
        card.write(out, config, format)
        return Exported((out / WEIGHTS).stat().st_size, quantized=quantized)

    if (target := target or card.target) is None:
        raise InputError(f"The draft {source} does not name its target. Give --target.")
    target, shape = locate(target, "--target"), load_shape(target)
    check_shapes(source, config, target, shape)
    if target != card.target or not card.family:
        digest = card.digest if target == card.target else None
        card = replace(card, **Card.target_facts(target), digest=digest)
    config = replace(config, num_target_layers=shape.layers)
    engine = next((each for each in ENGINES.values() if each.format == format), VLLM)
    objection = engine.objection(card.pairing(config))
    if format == "speculators":
        objection = objection or speculators_objection(config)
        if engine.embedding_scale(card.pairing(config)) != 1:
            objection = f"a target of model_type {card.family} needs --format vllm"
    if objection:
        raise InputError(
            f"{engine.title} cannot run {source} as {format}: {objection}. "
            "Choose another --format, or train with other settings."
        )
    draft = load_finite(source)
    draft.config = config
    if format == "gguf":
        file = write_gguf(out, draft, dflash.own_keys(origin), card)
    else:
        file = write_folder(out, draft, dflash.own_keys(origin), card, engine, format)
    return Exported(
        file.stat().st_size, shell_line(engine.command(card.pairing(config), str(out.absolute())))
    )


def write_gguf(out: Path, draft: Draft, own: dict[str, Any], card: Card) -> Path:
    target = card.pairing(draft.config).target
    rope = getattr(load_config(target).get_text_config(), "rope_parameters", None) or {}
    own |= {"card": card.to_json(), "num_target_layers": draft.config.num_target_layers}
    gguf_file.write(out, draft, load_tokenizer(target), "mrope_section" in rope, own)
    return out


def write_folder(
    out: Path, draft: Draft, own: dict[str, Any], card: Card, engine: Engine, format: Format
) -> Path:
    pairing = card.pairing(draft.config)
    fold_scales(draft, scale := engine.embedding_scale(pairing))
    stored = dflash.stored_config(draft, None)
    if format == "speculators":
        classes = load_config(pairing.target).architectures or []
        stored = speculators.to_json(draft.config, pairing.target, classes) | {
            "dtype": stored["dtype"]
        }
    stored |= {dflash.IMPLIED_SCALE: scale} if scale != 1 else {}
    dflash.write(out, draft, dflash.stored_tensors(draft), stored | own | MARK)
    card.write(out, replace(draft.config, input_embedding_scale=scale), format)
    return out / WEIGHTS
