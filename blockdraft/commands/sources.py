"""`inspect`: show conversations as they were read, and which of their tokens would train."""

import json
from collections import Counter
from itertools import islice

from blockdraft.config import (
    DEFAULT_LENGTH,
    INSPECT_LIMIT,
    ColumnSettings,
    InspectSettings,
    Options,
    PromptSettings,
    TargetSettings,
)
from blockdraft.console import note, printable, working
from blockdraft.data.encoding import encode_logged
from blockdraft.sources.example import Conversation, Skips
from blockdraft.sources.reading import read_source
from blockdraft.sources.request_style import RequestStyle
from blockdraft.target.chat import Chat, Refused, read_template
from blockdraft.target.loading import load_tokenizer


def inspect(options: Options, started: float) -> None:
    settings = options[InspectSettings]
    prompts = options[PromptSettings]
    chat = None
    if target := options[TargetSettings].target:
        template = read_template(prompts.chat_template)
        chat = Chat(load_tokenizer(target), template, prompts.template_kwargs)
    is_raw = chat is not None and chat.is_raw
    limit = settings.limit or (None if settings.json else INSPECT_LIMIT)

    skips = Skips()
    conversations = read_source(
        settings.source, options[ColumnSettings], RequestStyle(is_raw), skips
    )
    by_cut: Counter[bool] = Counter()
    for conversation in islice(conversations, limit):
        by_cut[conversation.cut] += 1
        if settings.json:
            print(as_json(conversation))
        else:
            print(printable(preview(conversation, chat, prompts.max_length or DEFAULT_LENGTH)))
    if by_cut.total() == limit:
        with working("Counting the rest", skips.so_far):
            by_cut.update(conversation.cut for conversation in conversations)
    count = by_cut.total()
    cut = by_cut[True]
    note(skips.summary(f"{count:,} conversations, {cut:,} of them cut short by their server"))


def as_json(conversation: Conversation) -> str:
    extras = {"tools": conversation.tools, "chat_template_kwargs": conversation.variables}
    present = {key: value for key, value in extras.items() if value}
    return json.dumps({"messages": conversation.messages} | present)


def preview(conversation: Conversation, chat: Chat | None, max_length: int) -> str:
    parts = [f"== {conversation.where}"]
    if chat is None:
        parts += [f"-- {m['role']}\n{m['content']}" for m in conversation.messages]
        return "\n".join(parts)
    for example in conversation.examples():
        try:
            sample = encode_logged(example, chat, max_length, {chat.tokenizer.eos_token_id})
        except Refused as error:
            parts.append(f"-- skipped: {error}")
            continue
        prompt = sample.prompt
        answer = sample.answer
        parts += [f"-- context, {len(prompt)} tokens", chat.tokenizer.decode(prompt)]
        if answer:
            parts.append(f"-- trains with --answers keep, {len(answer)} tokens")
            parts.append(chat.tokenizer.decode(answer))
        else:
            parts.append("-- the target's own answer trains")
    return "\n".join(parts)
