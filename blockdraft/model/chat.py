"""Text to token ids, exactly as a server would make them."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from blockdraft.errors import InputError, first_line

Message = dict[str, Any]

RAW = "none"
MARKER = "\x00answer\x00"


def read_template(option: str | None) -> str | None:
    """The text that --chat-template names."""
    if option is None or option.lower() == RAW:
        return option and RAW
    if "{{" in option or "{%" in option:
        return option
    try:
        return Path(option).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot read --chat-template {option}. Name a UTF-8 Jinja file, or {RAW}."
        ) from error


class Refused(InputError):
    """One conversation cannot be used. Others may."""


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    template: str | None = None  # None is the tokenizer's own
    variables: dict[str, Any] | None = None

    @property
    def is_raw(self) -> bool:
        return self.template == RAW or not (self.template or self.tokenizer.chat_template)

    def prompt_ids(self, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
        """The ids that a server would see before it answers."""
        if self.is_raw:
            ids = self.encode("\n\n".join(m["content"] for m in messages), special=True)
        else:
            ids = self.encode(self._render(messages, tools, generate=True))
        if not ids:
            raise Refused("the prompt is empty")
        return ids

    def answer_ids(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        answer: Message,
        stop_ids: Collection[int],
    ) -> list[int]:
        """The ids that the target generated for a logged answer, up to its end token."""
        if self.is_raw:
            end = self.tokenizer.eos_token_id
            return self.encode(answer["content"]) + ([end] if end in stop_ids else [])
        whole = self._render([*messages, answer], tools)
        # What a template puts before any answer, such as an empty thinking block, is filler.
        marked = self._render([*messages, {"role": "assistant", "content": MARKER}], tools)
        filler, _, closing = marked.partition(MARKER)
        for start in (filler, self._render(messages, tools, generate=True)):
            if whole.startswith(start):
                text = whole.removeprefix(start)
                ids = self.encode(text)
                end = next((i for i, token in enumerate(ids) if token in stop_ids), None)
                return self.encode(text.removesuffix(closing)) if end is None else ids[: end + 1]
        raise Refused("the chat template does not put the answer after its prompt")

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def encode(self, text: str, special: bool = False) -> list[int]:
        # JSON can hold half of a surrogate pair, which a tokenizer cannot.
        text = text.encode(errors="replace").decode()
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def _render(
        self, messages: list[Message], tools: list[Any] | None, generate: bool = False
    ) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.template,
                add_generation_prompt=generate,
                tokenize=False,
                **(self.variables or {}),
            )
        except TemplateSyntaxError as error:
            raise InputError(
                f"Line {error.lineno} of the chat template is broken: {first_line(error)}. "
                "Fix it, or name another with --chat-template."
            ) from error
        except (TemplateError, TypeError, ValueError) as error:
            raise Refused(f"the chat template refuses it ({first_line(error)})") from error
