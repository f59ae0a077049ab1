"""Warnings about limits that cut answers, since a draft learns only the part before the cut."""

from contextlib import suppress

from blockdraft.config import CPU_DEFAULTS
from blockdraft.console import note
from blockdraft.data.shards import Manifest
from blockdraft.target.answer_text import thinking_tags
from blockdraft.target.chat import Chat, Refused

FEWEST_ANSWERS = 16  # to judge by
THINKING_SWITCHES = ("enable_thinking", "thinking")  # as chat templates name theirs
ROOM_TO_THINK = 4096  # tokens
PROBE = [{"role": "user", "content": "Hello"}]


def warn_if_cut(manifest: Manifest, on_gpu: bool) -> None:
    """If most answers so far have no end. The CPU's default limit cuts them on purpose."""
    answers = manifest.counts.get("prompts", 0)
    cut = manifest.counts.get("cut_short", 0)
    if answers < FEWEST_ANSWERS or cut <= answers / 2:
        return
    settings = manifest.settings
    length = f"--max-length {settings['max_length']}"
    if settings["answers"] == "keep":
        cause = f"by {length}, or already in the log"
    elif on_gpu or settings["max_new_tokens"] != CPU_DEFAULTS.max_new_tokens:
        cause = f"by --max-new-tokens {settings['max_new_tokens']}, by {length} or at a loop"
    else:
        return
    note(
        f"Warning: {cut / answers:.0%} of {answers:,} answers are cut {cause}, so the draft seldom "
        "sees how one ends. To raise a limit, prepare into another --out."
    )


def warn_if_thinking_is_cut(chat: Chat, answer_limit: int) -> None:
    if answer_limit >= ROOM_TO_THINK or not thinks(chat):
        return
    advice = f"Raise --max-new-tokens to {2 * ROOM_TO_THINK}, and --max-length beyond that"
    if switch := thinking_switch(chat):
        advice += (
            f". If you serve it without thinking, give --template-kwargs '{{\"{switch}\": false}}'"
        )
    note(
        f"Warning: the chat template has thinking on, and many answers will reach their limit of "
        f"{answer_limit:,} tokens before it ends. {advice}."
    )


def thinks(chat: Chat) -> bool:
    """Whether its prompts ask for thinking: by a switch that is on, or by opening the tag."""
    if chat.is_raw:
        return False
    opens_block = rendered(chat).rstrip().endswith(thinking_tags(chat.jinja).open)
    return opens_block or thinking_switch(chat) is not None


def thinking_switch(chat: Chat) -> str | None:
    """The variable that would turn thinking off, if it is on."""
    for name in THINKING_SWITCHES:
        on = rendered(chat.for_request({name: True}))
        off = rendered(chat.for_request({name: False}))
        if rendered(chat) == on != off:
            return name
    return None


def rendered(chat: Chat) -> str:
    """A prompt as the target would see it, or nothing if the template wants another kind."""
    with suppress(Refused):
        return chat.tokenizer.decode(chat.prompt_ids(PROBE))
    return ""
