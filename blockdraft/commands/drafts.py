"""`generate` and `export`: the commands that use a finished draft."""

import secrets
import sys
from dataclasses import replace
from pathlib import Path

from blockdraft.config import (
    DEFAULT_NEW_TOKENS,
    ExportSettings,
    GenerateSettings,
    Options,
    PromptSettings,
    Sampling,
    Speculation,
    TargetSettings,
)
from blockdraft.console import printable, working
from blockdraft.errors import InputError
from blockdraft.formats.export import export_draft
from blockdraft.inference.models import Models
from blockdraft.inference.sequence import Request
from blockdraft.inference.text import Stops
from blockdraft.inference.verification import rule_for
from blockdraft.run.corpus import read_corpus
from blockdraft.run.lineage import card_with_history
from blockdraft.target.chat import Refused


def load_models(options: Options, draft: str | None, sharded: bool = False) -> Models:
    corpus = options[Speculation].corpus
    with working("Loading the models"):
        return Models.load(
            draft,
            options[TargetSettings].target,
            options[TargetSettings].precision,
            options[PromptSettings].chat_template,
            options[PromptSettings].template_kwargs,
            sharded,
            options[Speculation].generic,
            corpus=None if corpus is None else read_corpus(corpus),
            allow_pickle=options[TargetSettings].allow_pickle,
        )


def refuse_idle_corpus(options: Options, engine: str | None = None) -> None:
    """A corpus adds its guesses to a tree, so refuse it where a draft would give only its chain."""
    speculation = options[Speculation]
    sampling = options[Sampling]
    if speculation.corpus is None or speculation.tree_nodes is not None:
        return
    if engine is not None or rule_for(sampling).draws_chain:
        cause = f"--engine {engine}" if engine else f"--verify {sampling.verify}"
        raise InputError(
            f"{cause} verifies only the draft's chain. Add --tree-nodes, or remove --corpus."
        )


def generate(options: Options, started: float) -> None:
    settings = options[GenerateSettings]
    limits = options[PromptSettings]
    sampling = options[Sampling]
    if sampling.seed is None:
        sampling = replace(sampling, seed=secrets.randbits(63))
    if settings.chain and options[Speculation].corpus is not None:
        raise InputError("--chain uses no n-gram lookup. Remove it, or --corpus.")
    if settings.draft is not None:
        refuse_idle_corpus(options)
    models = load_models(options, settings.draft)
    engine = models.engine(sampling, options[Speculation].tree_nodes, settings.chain)
    stops = Stops(models.chat, settings.stop or [])
    try:
        ids = models.encode(settings.prompt)
    except Refused as error:
        raise InputError(f"Cannot answer the prompt: {error}.") from error
    tokens = limits.max_new_tokens or DEFAULT_NEW_TOKENS
    if limits.max_length is not None:
        tokens = min(tokens, limits.max_length - len(ids))
        if tokens < 1:
            raise InputError(f"The prompt has {len(ids)} tokens. Raise --max-length above that.")

    engine.submit(Request(ids, tokens, sampling, stops))
    for piece in stops.stream(engine.run()):
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()


def export(options: Options, started: float) -> None:
    settings = options[ExportSettings]
    if not (settings.draft and settings.format and settings.out):
        raise InputError("export needs --draft, --format and --out. Give all three.")
    out = Path(settings.out).expanduser()
    card = card_with_history(settings.draft)
    exported = export_draft(
        settings.draft,
        settings.format,
        out,
        settings.target,
        settings.compact,
        card,
        settings.allow_pickle,
    )
    shown = printable(settings.out)
    size = f"{exported.size / 1e6:.4g} MB"
    if (quantized := exported.quantized) is None:
        print(f"{shown} holds the draft in {size}. Serve it with:")
        print(printable(exported.command or ""))
        return
    print(
        f"{shown} holds {quantized.layers} layers in {settings.format}: "
        f"weights only, with activations unquantized. They take {quantized.packed / 1e6:.3g} MB, "
        f"{quantized.in_bf16 / quantized.packed:.2f} times less than in bf16. "
        f"The rest is in bf16, and the whole file takes {size}."
    )
