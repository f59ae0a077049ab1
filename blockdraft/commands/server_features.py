"""`eval --estimate` and `compare --estimate` with the target's hidden states from a server."""

from blockdraft.config import (
    FeatureSettings,
    Options,
    PromptSettings,
    Speculation,
    TargetSettings,
)
from blockdraft.console import working
from blockdraft.draft.config import check_shapes
from blockdraft.errors import InputError
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.inference.models import Models, attached, chat_for
from blockdraft.run.corpus import read_corpus
from blockdraft.target.served import ServedTarget, served_shape


def takes_features(options: Options, is_estimate: bool) -> bool:
    """Whether a server is to stand for the target's layers."""
    settings = options[FeatureSettings]
    if settings.features == "server" and not is_estimate:
        raise InputError("--features server cannot decode. Add --estimate, or remove it.")
    is_implied = is_estimate and settings.server is not None
    if is_implied and settings.features not in ("auto", "server"):
        raise InputError(f"--features {settings.features} does not use --server. Remove one.")
    return settings.features == "server" or is_implied


def load_served_models(options: Options, draft: str) -> Models:
    """They can replay answers, but make no engine."""
    asked = options[TargetSettings]
    limits = options[PromptSettings]
    config, origin = read_config(draft, allow_pickle=asked.allow_pickle)
    name = asked.target or (origin.target.name if origin else None)
    if name is None:
        raise InputError(f"The draft {draft} does not name its target. Give --target.")
    check_shapes(draft, config, name, served_shape(name))
    with working("Loading the draft, and the target without its layers"):
        chat = chat_for(name, origin, limits.chat_template, limits.template_kwargs)
        target = ServedTarget(name, asked.precision)
        loaded = load_draft(draft, allow_pickle=asked.allow_pickle)
        models = Models(target, attached(loaded, draft, origin, target), chat)
    if Speculation in options.groups and (run := options[Speculation].corpus) is not None:
        corpus = read_corpus(run)
        corpus.check(target.identity)
        models.corpus = corpus.ngrams
    return models
