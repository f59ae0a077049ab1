"""`eval --server`: prompts to a running engine's acceptance and throughput."""

from dataclasses import asdict
from typing import Any

from blockdraft import ranks
from blockdraft.config import (
    DEFAULT_NEW_TOKENS,
    ColumnSettings,
    EvalSettings,
    Options,
    PromptSettings,
    ReportSettings,
    Sampling,
    Selection,
    Speculation,
    TargetSettings,
    flag,
)
from blockdraft.console import note
from blockdraft.data.server import Server
from blockdraft.errors import InputError
from blockdraft.eval.served import request_bodies, served_round
from blockdraft.formats.reading import read_config
from blockdraft.inference.pair import chat_for
from blockdraft.run.evaluate import results_of
from blockdraft.run.prompts import Prompts
from blockdraft.sources.example import Example
from blockdraft.target.chat import with_text_arguments
from blockdraft.target.loading import load_shape

CONCURRENCY = (1, 4, 16)


def check_flags(options: Options) -> None:
    settings = options[EvalSettings]
    local = {name: getattr(settings, name) for name in ("engine", "draft_tokens")}
    local |= {"tree_nodes": options[Speculation].tree_nodes}
    local |= {"draft_temperature": options[Sampling].draft_temperature}
    for name, value in local.items():
        if value is not None:
            raise InputError(f"A server has its own {flag(name)}. Remove it, or --server.")
    if settings.estimate or options[ReportSettings].show_answers:
        raise InputError("--estimate and --show-answers need a local draft. Remove --server.")
    if ranks.count() > 1:
        raise InputError("--server needs one process. Start without `accelerate launch`.")


def as_messages(example: Example, variables: dict[str, Any] | None) -> dict[str, Any]:
    own = example.conversation
    fields = {"tools": own.tools, "chat_template_kwargs": (variables or {}) | (own.variables or {})}
    messages = [with_text_arguments(message) for message in example.history]
    return {"messages": messages} | {key: value for key, value in fields.items() if value}


def prompt_fields(options: Options, prompts: Prompts) -> dict[str, list[dict[str, Any]]]:
    """Token ids, exactly as our own eval decodes them, if the target is known. Else messages."""
    asked, most = options[PromptSettings], prompts.limit
    origin = read_config(prompts.draft)[1] if prompts.draft else None
    target = options[TargetSettings].target or (origin.target.name if origin else None)
    if target is None:
        if asked.chat_template or asked.max_length or prompts.held_out:
            raise InputError("These prompts need the target's tokenizer. Give --target.")
        return {
            name: [as_messages(each, asked.template_kwargs) for each in examples[:most]]
            for name, examples in prompts.files.items()
        }
    chat = chat_for(target, origin, asked.chat_template, asked.template_kwargs)
    limit = load_shape(target).context_limit
    limit, tokens = (
        min(limit, asked.max_length or limit),
        asked.max_new_tokens or DEFAULT_NEW_TOKENS,
    )
    domains = prompts.encoded(chat, limit)
    return {
        name: [{"prompt": ids, "max_tokens": max(1, min(tokens, limit - len(ids)))} for ids in each]
        for name, each in domains.items()
    }


def measure_server(options: Options, url: str) -> dict[str, Any]:
    settings, sampling = options[EvalSettings], options[Sampling]
    check_flags(options)
    server = Server.at(url)
    domains = prompt_fields(options, Prompts.read(options[Selection], options[ColumnSettings]))
    model, results = server.model(settings.server_model, 1), {}
    tokens = options[PromptSettings].max_new_tokens or DEFAULT_NEW_TOKENS
    for name, prompts in domains.items():
        bodies = request_bodies(model, prompts, sampling, tokens)
        levels = settings.concurrency or CONCURRENCY
        if max(levels) > len(bodies):
            note(f"Warning: {name} has only {len(bodies)} prompts to send {max(levels)} at once.")
        rounds = [served_round(server, bodies, level).figures for level in levels]
        unknown = dict.fromkeys(["plain_tokens_per_second", "speedup"])
        results[name] = rounds[0] | unknown | {"rounds": rounds}
    if not any(domain["acceptance_length"] for domain in results.values()):
        note(
            "The server counted no guesses. It has no draft, or its metrics are off: "
            "llama.cpp needs --metrics, and SGLang --enable-metrics."
        )
    used = {k: v for k, v in asdict(sampling).items() if k not in ("verify", "draft_temperature")}
    used |= {"seed": sampling.seed or 0, "max_new_tokens": tokens}
    used |= {"server": server.url, "server_model": model}
    return results_of(used, results)
