"""`eval --server`: prompts to a running engine's acceptance and throughput."""

from typing import Any

from blockdraft import ranks
from blockdraft.config import (
    DEFAULT_CONCURRENCY,
    DEFAULT_NEW_TOKENS,
    EvalSettings,
    Options,
    PromptSettings,
    ReportSettings,
    Sampling,
    Speculation,
    TargetSettings,
)
from blockdraft.console import note
from blockdraft.data.server import Server
from blockdraft.errors import InputError
from blockdraft.eval.evaluation import eval_results
from blockdraft.eval.prompts import Prompts
from blockdraft.eval.results import EvalResults, ServedResults, sampling_to_json
from blockdraft.eval.served import lookup_on, request_bodies, served_round
from blockdraft.formats.reading import read_config
from blockdraft.inference.models import chat_for
from blockdraft.sources.example import Example
from blockdraft.target.chat import Chat, with_text_arguments
from blockdraft.target.served import served_shape

Fields = dict[str, Any]  # of one request


def measure_server(options: Options, url: str, prompts: Prompts) -> EvalResults:
    settings = options[EvalSettings]
    sampling = options[Sampling]
    check_flags(options)
    server = Server.at(url)
    tokens = options[PromptSettings].max_new_tokens or DEFAULT_NEW_TOKENS
    chat, domains = prompt_fields(options, prompts, tokens)
    prompts.logged.warn_if_ignored(sampling, tokens)
    model = server.model(settings.server_model, 1)
    levels = settings.concurrency or DEFAULT_CONCURRENCY

    results: dict[str, ServedResults] = {}
    for name, fields in domains.items():
        bodies = request_bodies(model, fields, sampling, tokens)
        if max(levels) > len(bodies):
            note(f"Warning: {name} has only {len(bodies)} prompts to send {max(levels)} at once.")
        served = [served_round(server, bodies, level) for level in levels]
        rounds = [each.figures for each in served]
        first = rounds[0]
        results[name] = {
            **first,
            "plain_tokens_per_second": None,
            "speedup": None,
            "rounds": rounds,
        }
        if chat is not None:
            results[name]["lookup"] = lookup_on(
                served[0], [each["prompt"] for each in fields], chat
            )
    if chat is None:
        note("Give --target to see what n-gram lookup would accept on the same answers.")
    if not any(domain["acceptance_length"] for domain in results.values()):
        note(
            "The server counted no guesses. It has no draft, or its metrics are off: "
            "llama.cpp needs --metrics, and SGLang --enable-metrics."
        )

    used = sampling_to_json(sampling)
    del used["verify"], used["draft_temperature"]  # the server has its own
    used |= {"max_new_tokens": tokens, "server": server.url, "server_model": model}
    return eval_results(used, results)


def check_flags(options: Options) -> None:
    settings = options[EvalSettings]
    local_flags = {
        "--engine": settings.engine,
        "--draft-tokens": settings.draft_tokens,
        "--tree-nodes": options[Speculation].tree_nodes,
        "--draft-temperature": options[Sampling].draft_temperature,
    }
    for flag, value in local_flags.items():
        if value is not None:
            raise InputError(f"A server has its own {flag}. Remove it, or --server.")
    if options[ReportSettings].show_answers:
        raise InputError("--show-answers needs a local draft. Remove --server.")
    if options[Speculation].corpus is not None:
        raise InputError("A server cannot use --corpus. Remove it, or --server.")
    if ranks.count() > 1:
        raise InputError("--server needs one process. Start without `accelerate launch`.")


def prompt_fields(
    options: Options, prompts: Prompts, tokens: int
) -> tuple[Chat | None, dict[str, list[Fields]]]:
    """Token ids, exactly as our own eval decodes them, if the target is known. Else messages."""
    asked = options[PromptSettings]
    allow_pickle = options[TargetSettings].allow_pickle
    origin = read_config(prompts.draft, allow_pickle=allow_pickle)[1] if prompts.draft else None
    target = options[TargetSettings].target or (origin.target.name if origin else None)
    if target is None:
        if asked.chat_template or asked.max_length or prompts.held_out:
            raise InputError("These prompts need the target's tokenizer. Give --target.")
        return None, {
            name: [as_messages(each, asked.template_kwargs) for each in examples[: prompts.limit]]
            for name, examples in prompts.files.items()
        }

    chat = chat_for(target, origin, asked.chat_template, asked.template_kwargs)
    context_limit = served_shape(target).context_limit
    max_length = min(context_limit, asked.max_length or context_limit)

    def as_ids(ids: list[int]) -> Fields:
        return {"prompt": ids, "max_tokens": max(1, min(tokens, max_length - len(ids)))}

    domains = prompts.encoded(chat, max_length)
    return chat, {name: [as_ids(ids) for ids in each] for name, each in domains.items()}


def as_messages(example: Example, variables: dict[str, Any] | None) -> Fields:
    fields: Fields = {"messages": [with_text_arguments(message) for message in example.history]}
    if example.conversation.tools:
        fields["tools"] = example.conversation.tools
    if merged := (variables or {}) | (example.conversation.variables or {}):
        fields["chat_template_kwargs"] = merged
    return fields
