"""`inspect`: show conversations as they were read, and which of their tokens would train."""

import json
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from blockdraft.config import (
    DEFAULT_LENGTH,
    INSPECT_LIMIT,
    CodeSettings,
    ColumnSettings,
    InspectSettings,
    Options,
    PromptSettings,
    Sampling,
    TargetSettings,
)
from blockdraft.console import note, printable, working
from blockdraft.data.encoding import Encoder, encode_prompt
from blockdraft.data.lengths import screened
from blockdraft.errors import InputError
from blockdraft.sources.code.request_style import RequestStyle, read_templates
from blockdraft.sources.example import Conversation, Example, Skips
from blockdraft.sources.reading import read_source
from blockdraft.target.chat import Chat, Message, Refused, read_template
from blockdraft.target.loading import load_config, load_stop_ids, load_tokenizer
from blockdraft.target.shape import TargetShape

OWN_ANSWER = "-- the target's own answer trains"


def inspect(options: Options, started: float) -> None:
    settings = options[InspectSettings]
    prompts = options[PromptSettings]
    chat = None
    encoder = None
    if target := options[TargetSettings].target:
        template = read_template(prompts.chat_template)
        chat = Chat(load_tokenizer(target), template, prompts.template_kwargs)
        stop_ids = load_stop_ids(target, chat.tokenizer)
        max_length = max_length_of(target, prompts.max_length)
        encoder = Encoder(chat, stop_ids, max_length, max_new_tokens=0, sampling=Sampling())
    code = options[CodeSettings]
    style = RequestStyle.of(code, read_templates(code), chat)
    limit = settings.limit or (None if settings.json else INSPECT_LIMIT)

    skips = Skips()
    conversations = read_source(settings.source, options[ColumnSettings], style, skips)
    by_cut: Counter[bool] = Counter()
    for conversation in islice(conversations, limit):
        by_cut[conversation.cut] += 1
        if settings.json:
            print(as_json(conversation))
        else:
            print(preview(conversation, encoder))
    if settings.limit is None and by_cut.total() == limit:
        with working("Counting the rest", skips.so_far):
            by_cut.update(conversation.cut for conversation in conversations)
    count = by_cut.total()
    cut = by_cut[True]
    note(skips.summary(f"{count:,} conversations, {cut:,} of them cut short by their server"))
    if count == settings.limit:
        note(f"Reading stopped at --limit {count:,}.")


def max_length_of(target: str, asked: int | None) -> int:
    """Within the target's context, as `prepare` has it."""
    max_length = asked or DEFAULT_LENGTH
    with suppress(InputError):  # a tokenizer is all that `inspect` needs of a target
        max_length = min(max_length, TargetShape.read(target, load_config(target)).context_limit)
    return max_length


def as_json(conversation: Conversation) -> str:
    extras = {"tools": conversation.tools, "chat_template_kwargs": conversation.variables}
    present: dict[str, Any] = {key: value for key, value in extras.items() if value}
    if conversation.is_completion:
        present["raw"] = True
    if conversation.suffix is not None:
        present["suffix"] = conversation.suffix
    return json.dumps({"messages": conversation.messages} | present)


def preview(conversation: Conversation, encoder: Encoder | None) -> str:
    kind = " (a completion)" if conversation.is_completion else ""
    parts = [f"== {conversation.where}{kind}"]
    if encoder is None:
        for message in conversation.messages:
            parts += message_lines(message)
        if conversation.suffix is not None:
            parts += ["-- suffix", conversation.suffix]
    else:
        for example in screened(conversation.examples(), encoder.chat, encoder.max_length):
            parts += token_lines(example, encoder)
    return printable("\n".join(parts))


def message_lines(message: Message) -> list[str]:
    lines = []
    if reasoning := message.get("reasoning_content"):
        lines += ["-- reasoning", reasoning]
    lines += [f"-- {message['role']}", message["content"]]
    for call in message.get("tool_calls", ()):
        lines += ["-- tool call", json.dumps(call["function"], ensure_ascii=False)]
    return lines


def token_lines(example: Example, encoder: Encoder) -> list[str]:
    """A default run needs only the prompt, so it may use a turn that --answers keep skips."""
    decode = partial(encoder.chat.tokenizer.decode, clean_up_tokenization_spaces=False)
    try:
        prompt = encode_prompt(example, encoder.chat, encoder.max_length).prompt
    except Refused as error:
        return [f"-- skipped: {error}"]
    lines = [f"-- context, {len(prompt)} tokens", decode(prompt)]
    try:
        answer = encoder.encode(example).answer
    except Refused as error:
        return [*lines, OWN_ANSWER, f"-- skipped with --answers keep: {error}"]
    if not answer:
        return [*lines, OWN_ANSWER]
    return [*lines, f"-- trains with --answers keep, {len(answer)} tokens", decode(answer)]
