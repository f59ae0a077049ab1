"""Text to token ids, exactly as a server would make them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from blockdraft.console import note
from blockdraft.errors import InputError
from blockdraft.target.answer_text import REGENERATE, answer_text
from blockdraft.target.infilling import infill_format, token_id
from blockdraft.target.template import (
    SYSTEM_ROLES,
    Message,
    Refused,
    Template,
    with_text_arguments,
)

__all__ = [
    "CHARACTERS_PER_TOKEN",
    "RAW",
    "Chat",
    "Message",
    "Refused",
    "TooLong",
    "read_template",
    "with_text_arguments",
]

RAW = "none"
CHARACTERS_PER_TOKEN = 64  # far above any real text's mean, so longer text needs no tokenizing
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>")  # beside a chat model's end of turn
CONTEXT_CHARACTERS = 128  # of a prompt, which decide how the start of its answer is tokenized
SEPARATOR = "\N{WHITE SMILING FACE}"  # merges with no text after it
OTHER_TEMPLATE = "give the --chat-template that you serve with"


def read_template(option: str | None) -> str | None:
    """The text that --chat-template names."""
    if option is None:
        return None
    if option.lower() == RAW:
        return RAW
    if "{{" in option or "{%" in option:
        return option
    try:
        return Path(option).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot read --chat-template {option}. Name a UTF-8 Jinja file, or {RAW}."
        ) from error


class TooLong(Refused):
    """A prompt leaves no room for an answer."""


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    template: str | None = None  # None is the tokenizer's own
    variables: dict[str, Any] | None = None
    suffix: str | None = None  # raw prompts ask to fill the gap before this text
    is_logged: bool = False  # a history that the template empties is refused, not just named
    # Copies share these two, so that each probe runs and each warning shows once.
    probed: dict[str, str | None] = field(default_factory=dict, compare=False, repr=False)
    warned: set[str] = field(default_factory=set, compare=False, repr=False)

    @property
    def is_raw(self) -> bool:
        return self.template == RAW or not (self.template or self.tokenizer.chat_template)

    @property
    def can_infill(self) -> bool:
        """Whether the tokenizer has tokens for fill-in-the-middle."""
        return infill_format(self.tokenizer) is not None

    @property
    def jinja(self) -> Template:
        return Template(self.tokenizer, self.template, self.variables or {}, self.probed)

    def for_request(self, variables: dict[str, Any] | None) -> "Chat":
        """For a logged request, whose own variables override ours, as they do a server's."""
        merged = (self.variables or {}) | variables if variables else self.variables
        return replace(self, variables=merged, is_logged=True)

    def for_completion(self, suffix: str | None) -> "Chat":
        """The completions API takes raw text."""
        return replace(self, template=RAW, suffix=suffix)

    def prompt_text(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        if self.is_raw:
            return self._raw_prompt(messages)
        return self.jinja.render(messages, tools, generate=True)

    def prompt_ids(
        self, messages: list[Message], tools: list[Any] | None = None, limit: float = math.inf
    ) -> list[int]:
        """The ids that a server would see before it answers. Text far over `limit` is refused."""
        self._check_history(messages, tools)
        text = self.prompt_text(messages, tools)
        if len(text) > CHARACTERS_PER_TOKEN * limit:
            raise TooLong(f"shorten its {len(text):,} characters to under {limit:,} tokens")
        ids = self.encode(text, special=self.is_raw)
        if not ids:
            raise Refused("the prompt is empty")
        return ids

    def answer_ids(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        answer: Message,
        stop_ids: Collection[int],
        cut: bool = False,
    ) -> list[int]:
        """The ids that the target generated for a logged answer, up to its end token.

        An answer that was `cut` by a token limit closes nothing, and has no end token.
        """
        has_calls = bool(answer.get("tool_calls"))
        if self.is_raw:
            if has_calls:
                raise Refused(f"raw text leaves out its tool calls; {OTHER_TEMPLATE}")
            prompt = self._raw_prompt(messages)
            ids = self._encode_after(prompt, answer["content"])
            if cut or (ids and ids[-1] in stop_ids):
                return ids
            return ids + self._end_of_raw(prompt, stop_ids)

        if cut and has_calls and not has_whole_arguments(answer["tool_calls"][-1]):
            raise Refused(f"a token limit cut its tool call; {REGENERATE}")
        header, body, closing = answer_text(self.jinja, messages, tools, answer, cut)
        written = self._encode_after(header, body)
        inner = written + self.encode(str(answer["tool_calls"])) if has_calls else written[:-1]
        if any(token in stop_ids for token in inner):
            raise Refused(f"its answer holds an end token before its end; {REGENERATE}")
        if cut and not has_calls:
            return written
        ids = through_end(self._encode_after(header, body + closing), stop_ids)
        if not ids:
            ids = self._closed(header, body, closing, has_calls, stop_ids)
        if cut and ids and ids[-1] in stop_ids:
            ids.pop()
        return ids

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def encode(self, text: str, special: bool = False) -> list[int]:
        # JSON can hold half of a surrogate pair, which a tokenizer cannot.
        text = text.encode(errors="replace").decode()
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def _encode_after(self, prompt: str, text: str) -> list[int]:
        """As a continuation: SentencePiece would put a space before a text that stands alone."""
        for context in (prompt[-CONTEXT_CHARACTERS:], SEPARATOR):
            known = self.encode(context)
            ids = self.encode(context + text)
            if known and ids[: len(known)] == known:
                return ids[len(known) :]
        return self.encode(text)

    def _closed(
        self, header: str, body: str, closing: str, has_calls: bool, stop_ids: Collection[int]
    ) -> list[int]:
        """An answer that the template left without an end token, with the one that ended it."""
        # GLM ends a turn with the tag of the next role, and others close it only once that follows.
        ending = closing + self.jinja.between_turns(has_calls)
        ids = self._encode_after(header, body + ending)
        if ended := through_end(ids, stop_ids):
            return ended

        added = self.tokenizer.added_tokens_decoder
        ending_ids = self.encode(ending)
        closers = [i for i, each in enumerate(ending_ids) if each in added and added[each].special]
        if not closers:  # a template of plain text, for a model that ends as it ends any text
            ids = self._encode_after(header, body + closing.rstrip())
            return ids + self._end_of_raw("", stop_ids)
        closer = len(ids) - len(ending_ids) + closers[0]
        if not stop_ids:
            return ids[:closer]
        if len(stop_ids) == 1 and not has_calls:
            # A folder of tokenizer files names one end token, which need not be that of a turn.
            return ids[: closer + 1]
        raise Refused(
            "the chat template ends its answer with none of the target's end tokens; "
            f"add the right one to generation_config.json, or {REGENERATE}"
        )

    def _end_of_raw(self, prompt: str, stop_ids: Collection[int]) -> list[int]:
        """The token with which the target ends raw text. Empty if it has none."""
        infill = infill_format(self.tokenizer)
        if infill and infill.end and infill.prefix in prompt:
            return self.tokenizer.convert_tokens_to_ids([infill.end])
        # A client may render a chat itself, and send it as raw text. Then a turn ends.
        names = {each: self.tokenizer.convert_ids_to_tokens(each) for each in sorted(stop_ids)}
        added = self.tokenizer.added_tokens_decoder
        candidates = [
            *(each for each, name in names.items() if each in added and name in prompt),
            *(token_id(self.tokenizer, name) for name in END_OF_TEXT),
            self.tokenizer.eos_token_id,
            *names,
        ]
        return [each for each in candidates if each is not None and each in stop_ids][:1]

    def _raw_prompt(self, messages: list[Message]) -> str:
        text = "\n\n".join(message["content"] for message in messages)
        if self.suffix is None:
            return text
        if infill := infill_format(self.tokenizer):
            return infill.prompt(text, self.suffix)
        if self.suffix:
            raise Refused("it has a suffix, and the target has no tokens for fill-in-the-middle")
        return text

    def _check_history(self, messages: list[Message], tools: list[Any] | None) -> None:
        """Say what the prompt will lack. Without its calls or results, a history makes no sense."""
        jinja = self.jinja
        roles = {message["role"] for message in messages}
        most_calls = max((len(each.get("tool_calls") or ()) for each in messages), default=0)
        lost = None
        if most_calls and (self.is_raw or jinja.drops_calls(several=most_calls > 1)):
            lost = "tool calls"
        elif "tool" in roles and not self.is_raw and jinja.drops_results():
            lost = "tool results"
        if lost and self.is_logged:
            raise Refused(f"{self._name} leaves out the {lost} of its history; {OTHER_TEMPLATE}")
        if lost:
            self._warn_of(lost)
        if tools and (self.is_raw or jinja.drops_tools()):
            self._warn_of("tool definitions")
        if not self.is_raw and roles.intersection(SYSTEM_ROLES) and jinja.drops_system_turn():
            self._warn_of("system turns")

    @property
    def _name(self) -> str:
        return "raw text" if self.is_raw else "the chat template"

    def _warn_of(self, lost: str) -> None:
        if lost not in self.warned:
            self.warned.add(lost)
            note(
                f"Warning: {self._name} leaves out {lost}, so the prompts lack them. "
                f"If your server shows them to the model, {OTHER_TEMPLATE}."
            )


def has_whole_arguments(call: dict[str, Any]) -> bool:
    """Unfinished JSON stays text, and a call that ends after its name has none."""
    arguments = call["function"]["arguments"]
    return isinstance(arguments, dict) and bool(arguments)


def through_end(ids: list[int], stop_ids: Collection[int]) -> list[int]:
    """The ids up to and with the first end token. Empty if there is none."""
    return next((ids[: i + 1] for i, token in enumerate(ids) if token in stop_ids), [])
