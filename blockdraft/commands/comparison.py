"""`compare`: two drafts on the same answers."""

from collections.abc import Set
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from blockdraft.commands.evaluation import (
    claim_json,
    read_prompts,
    refuse_unanswered,
    replayed_length,
)
from blockdraft.commands.server_features import load_served_models, takes_features
from blockdraft.config import (
    DEFAULT_NEW_TOKENS,
    CompareSettings,
    FeatureSettings,
    Options,
    PromptSettings,
    Sampling,
    Selection,
    TargetSettings,
    defaults_for,
)
from blockdraft.console import is_main_process, note, working
from blockdraft.data.capture.connecting import connect
from blockdraft.data.capture.features import ServerFeatures
from blockdraft.data.shards import Sample
from blockdraft.draft.config import check_shapes
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.eval.comparison import Comparison, Matched, comparison, print_comparison
from blockdraft.eval.estimate import Replayer
from blockdraft.eval.evaluation import seeded_requests
from blockdraft.eval.measure import decode_together
from blockdraft.eval.prompts import Prompts
from blockdraft.eval.results import is_comparison, sampling_to_json
from blockdraft.files import write_json
from blockdraft.formats.card import Card
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.inference.models import Models, check_target_matches, for_decoding
from blockdraft.report.saving import draft_settings
from blockdraft.run.job import join_ranks
from blockdraft.run.lineage import card_with_history

NOT_WON = 3  # the exit status under --gate


def compare(options: Options, started: float) -> int:
    settings = options[CompareSettings]
    selection = options[Selection]
    if not (settings.against and (selection.run or (selection.draft and selection.prompts))):
        raise InputError(
            "compare needs two drafts and prompts. Give --against, with --draft and --prompts "
            "or with --run."
        )
    json = claim_json(selection.json, is_comparison, "result of compare")
    if not takes_features(options, settings.estimate) and options[FeatureSettings].server:
        raise InputError("compare takes only hidden states from --server. Add --estimate.")
    read_config(settings.against, "--against", options[TargetSettings].allow_pickle)
    with join_ranks(), ExitStack() as stack:
        results = measure(options, settings.against, read_prompts(selection, options), stack)
    if is_main_process():
        print_comparison(results)
        if json:
            write_json(json, results)
    return NOT_WON if settings.gate and results["winner"] != "draft" else 0


def measure(options: Options, against: str, prompts: Prompts, stack: ExitStack) -> Comparison:
    """The stack closes the server of --features, if there is one."""
    assert prompts.draft is not None
    is_estimate = options[CompareSettings].estimate
    if is_estimate:
        refuse_unanswered(prompts)
    cards = [card_with_history(prompts.draft), card_with_history(against)]
    seen = seen_by(prompts.draft, cards[0]) | seen_by(against, cards[1])
    models, other, settings = load_both(options, prompts.draft, against)
    assert models.draft is not None
    default_length = replayed_length(cards) if is_estimate else None
    max_length = models.max_length(options[PromptSettings].max_length or default_length)
    if is_estimate:
        domains = prompts.answered(models.chat, max_length, models.target.stop_ids, seen)
        settings["estimate"] = True
    else:
        domains = prompts.unanswered(models.chat, max_length, seen)
        tokens = options[PromptSettings].max_new_tokens or DEFAULT_NEW_TOKENS
        prompts.logged.warn_if_ignored(options[Sampling], tokens)
        settings |= sampling_to_json(options[Sampling]) | {"max_new_tokens": tokens}

    replayers = [Replayer(each, models.target, has_trees=False) for each in (models.draft, other)]
    if takes_features(options, is_estimate):
        replayers = with_server(replayers, options[FeatureSettings], domains, stack)
    pairs = {}
    seen_counts = {}
    for name, samples in domains.items():
        unseen = [sample for sample in samples if sample.fingerprint not in seen]
        seen_counts[name] = len(samples) - len(unseen)
        if not is_estimate:
            unseen = answered(name, models, unseen, options[Sampling], tokens, max_length)
        own, others = (replayer.estimate(name, unseen) for replayer in replayers)
        pairs[name] = [Matched(*pair) for pair in zip(own, others, strict=True)]
    return comparison(pairs, prompts.traffic, seen_counts, settings)


def with_server(
    replayers: list[Replayer],
    settings: FeatureSettings,
    domains: dict[str, list[Sample]],
    stack: ExitStack,
) -> list[Replayer]:
    """One server gives the layers of both drafts."""
    taps = [each.draft.config.target_layer_ids for each in replayers]
    capture = stack.enter_context(connect(settings, replayers[0].target, chain(*taps)))
    features = [ServerFeatures(capture, own, settings) for own in taps]
    features[0].check_lengths(domains.values())
    return [replace(each, features=own) for each, own in zip(replayers, features, strict=True)]


def seen_by(draft: str, card: Card) -> Set[int]:
    if card.seen is None:
        note(f"{draft} has no record of its training prompts, so some of these may be among them.")
    return card.seen or frozenset()


def load_both(options: Options, draft: str, against: str) -> tuple[Models, Draft, dict[str, Any]]:
    """Also the settings that name them. The target and the chat template are those of `draft`."""
    asked = options[TargetSettings]
    limits = options[PromptSettings]
    config, origin = read_config(against, "--against", asked.allow_pickle)
    other = load_draft(against, "--against", asked.allow_pickle)
    own = load_draft(draft, allow_pickle=asked.allow_pickle)
    settings: dict[str, Any] = draft_settings(draft, own)
    del own  # the models load their own
    settings["against"] = against
    settings["against_checksum"] = draft_settings(against, other)["draft_checksum"]
    if takes_features(options, options[CompareSettings].estimate):
        models = load_served_models(options, draft)
    else:
        with working("Loading the models"):
            models = Models.load(
                draft,
                asked.target,
                asked.precision,
                limits.chat_template,
                limits.template_kwargs,
                allow_pickle=asked.allow_pickle,
            )
    target = models.target
    check_shapes(against, config, target.identity.name, target.shape)
    check_target_matches(against, origin, target)
    assert models.draft is not None
    if models.draft.config.guesses != config.guesses:
        note(
            f"Warning: --draft makes {models.draft.config.guesses} guesses and --against "
            f"{config.guesses}. More guesses accept more, and take longer to verify."
        )
    return models, for_decoding(other, target), settings | {"target": target.identity.name}


def answered(
    name: str,
    models: Models,
    samples: list[Sample],
    sampling: Sampling,
    max_new_tokens: int,
    max_length: int,
) -> list[Sample]:
    """With the target's own answers, which no draft has a part in."""
    prompts = [sample.prompt for sample in samples]
    requests = seeded_requests(prompts, sampling, max_new_tokens, max_length)
    engine = models.plain_engine(defaults_for(models.target.device.type == "cuda").batch_size)
    answers = decode_together(name, engine, requests)
    return [
        replace(sample, ids=torch.tensor(answer.ids))
        for sample, answer in zip(samples, answers, strict=True)
    ]
