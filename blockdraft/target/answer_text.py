"""The text that a model wrote for a logged answer, from the end of its prompt on.

A log holds an answer in parts: reasoning, text and tool calls. The markers and headers around them
come from the chat template, which is rendered with placeholders for the reasoning and the text.
That shows where each goes and whether one is left out, and keeps the template from trimming or
splitting what the model wrote.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from blockdraft.target.template import Message, Refused, Template

REASONING = "\x00reasoning\x00"
TEXT = "\x00text\x00"
PLACEHOLDERS = re.compile(f"({REASONING}|{TEXT})")
HISTORY_END = "history7f3a"  # letters and digits, as a tool's result may be written as JSON
REGENERATE = "drop --answers keep"


class ThinkingTags(NamedTuple):
    open: str
    close: str


THINKING_TAGS = (
    ThinkingTags("<seed:think>", "</seed:think>"),
    ThinkingTags("<mm:think>", "</mm:think>"),  # MiniMax M3
    ThinkingTags("[THINK]", "[/THINK]"),  # Mistral
    ThinkingTags("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    ThinkingTags("<|channel>thought", "<channel|>"),  # Gemma 4
)
COMMON_TAGS = ThinkingTags("<think>", "</think>")
THINKING_WORDS = re.compile(r"""think|thought|reasoning_content|[.'"]reasoning\b""", re.IGNORECASE)


def thinking_tags(template: Template) -> ThinkingTags:
    return next((tags for tags in THINKING_TAGS if tags.open in template.text), COMMON_TAGS)


class AnswerText(NamedTuple):
    header: str  # the prompt's end, after the text of its last message
    body: str  # up to the end of the answer's last part
    closing: str  # what the template writes after that, with its tool calls


def answer_text(
    template: Template, history: list[Message], tools: list[Any] | None, answer: Message, cut: bool
) -> AnswerText:
    # Some templates move the system turn or the tools once an answer follows, or write the time.
    # So only what follows the history is compared.
    last = history[-1] | {"content": history[-1]["content"] + HISTORY_END}
    marked = [*history[:-1], last]
    header = template.render(marked, tools, generate=True).rpartition(HISTORY_END)[2]
    return Turn(template, marked, tools, header, thinking_tags(template)).written(answer, cut)


@dataclass(frozen=True)
class Turn:
    template: Template
    history: list[Message]
    tools: list[Any] | None
    header: str
    tags: ThinkingTags

    @property
    def opens_thinking(self) -> bool:
        return self.header.rstrip().endswith(self.tags.open)

    @property
    def closes_thinking(self) -> bool:
        return self.header.rstrip().endswith(self.tags.close)

    def written(self, answer: Message, cut: bool) -> AnswerText:
        text = answer["content"]
        reasoning = answer.get("reasoning_content") or ""
        calls = answer.get("tool_calls")
        if not (reasoning.strip() and THINKING_WORDS.search(self.template.text)):
            reasoning = ""  # a target that never reasons would have written the rest alone
        if calls and not text.strip():
            text = ""
        is_inline = not reasoning and self._holds_thinking(text)
        if self.closes_thinking and (reasoning or is_inline):
            raise Refused(
                "it has reasoning, and its prompt turns thinking off; "
                "give the --template-kwargs that you serve with"
            )
        if cut and self.opens_thinking and not (reasoning or is_inline or calls):
            # Its text is unfinished thinking, or else the reply of a log that drops reasoning.
            raise Refused(f"a token limit cut it, perhaps while it was thinking; {REGENERATE}")
        if calls:
            self._check_calls(len(calls) > 1, bool(text))

        placeholders = {"role": "assistant", "content": TEXT if text else ""}
        if calls:
            placeholders["tool_calls"] = calls
        if reasoning:
            form = self._form_with_reasoning(placeholders, reasoning, text)
        elif is_inline:
            form = self._form_of_inline(placeholders)
            if calls and text.rstrip().endswith(self.tags.close):
                form = self._with_space_after_thinking(form, placeholders, text)
            if self.opens_thinking and text.lstrip().startswith(self.tags.open):
                text = text.lstrip().removeprefix(self.tags.open)
                text = text.removeprefix(self.header.rpartition(self.tags.open)[2])
        else:
            form = self._form_without_reasoning(placeholders)
        if text and TEXT not in form:
            raise Refused(f"the chat template leaves out its text; {REGENERATE}")
        return AnswerText(self.header, *filled(form, {REASONING: reasoning, TEXT: text}))

    def _holds_thinking(self, text: str) -> bool:
        """A server without a reasoning parser leaves the thinking block in the text."""
        if text.lstrip().startswith(self.tags.open):
            return True
        return self.opens_thinking and self.tags.close in text

    def _check_calls(self, several: bool, with_text: bool) -> None:
        if self.template.drops_calls_of_answer(several, with_text):
            raise Refused(
                "the chat template leaves out its tool calls; "
                "give the --chat-template that you serve with"
            )
        if with_text and self.template.puts_text_after_calls():
            raise Refused(f"the chat template puts its text after its tool calls; {REGENERATE}")
        if with_text and self.template.writes_text_as_reasoning():
            raise Refused(f"the chat template writes its text as reasoning; {REGENERATE}")

    def _rendered(self, answer: Message) -> str:
        return self.template.render([*self.history, answer], self.tools).rpartition(HISTORY_END)[2]

    def _after_header(self, rendered: str) -> str:
        if not rendered.startswith(self.header):
            raise Refused(
                f"the chat template does not put the answer after its prompt; {REGENERATE}"
            )
        return rendered.removeprefix(self.header)

    def _form_without_reasoning(self, placeholders: Message) -> str:
        rendered = self._rendered(placeholders)
        if self.opens_thinking:
            form = rendered.removeprefix(self.header)
            if form == rendered or self.tags.close not in form:
                raise Refused(
                    "its prompt opens a thinking block, and the log has no reasoning; "
                    f"give the --template-kwargs that you serve with, or {REGENERATE}"
                )
            return form
        if not rendered.startswith(self.header):
            # A prompt may end in an empty thinking block or a space that a history does without.
            plain = self._rendered({"role": "assistant", "content": TEXT}).partition(TEXT)[0]
            is_equivalent = self.closes_thinking or plain.rstrip() == self.header.rstrip()
            if is_equivalent and rendered.startswith(plain):
                return rendered.removeprefix(plain)
        return self._after_header(rendered)

    def _form_of_inline(self, placeholders: Message) -> str:
        """The text is all that the model wrote, so the template's own empty block goes."""
        before, text, after = self._rendered(placeholders).partition(TEXT)
        if self.opens_thinking:
            return text + after
        return self._after_header(before).partition(self.tags.open)[0] + text + after

    def _with_space_after_thinking(self, form: str, placeholders: Message, text: str) -> str:
        """A call that follows the closing tag is spaced otherwise than one that follows text."""
        before, placeholder, after = form.partition(TEXT)
        if text != text.rstrip():  # the log kept the model's own space
            return before + placeholder + after.lstrip()
        rendered = self._rendered(placeholders | {"content": "", "reasoning_content": REASONING})
        after_block = rendered.partition(self.tags.close)[2]
        return before + placeholder + (after_block or after)

    def _form_with_reasoning(self, placeholders: Message, reasoning: str, text: str) -> str:
        rendered = self._rendered(placeholders | {"reasoning_content": REASONING})
        if REASONING in rendered:
            return self._after_header(rendered)

        # Mistral's templates take reasoning as a part of the content.
        parts = [{"type": "thinking", "thinking": REASONING}]
        if text:
            parts.append({"type": "text", "text": TEXT})
        with suppress(Refused):
            form = self._after_header(self._rendered(placeholders | {"content": parts}))
            if REASONING in form and self.tags.close in form:
                return form

        # Others drop reasoning even from the last turn. It can be put back where the space around
        # the closing tag is known: from the template's empty block, or from the log.
        if self.opens_thinking:
            form = rendered.removeprefix(self.header)
            if form.lstrip().startswith(self.tags.close):
                return REASONING + form
            if reasoning.endswith("\n") and text.startswith("\n") and TEXT in rendered:
                return REASONING + self.tags.close + rendered[rendered.index(TEXT) :]
        raise Refused(f"the chat template leaves out its reasoning; {REGENERATE}")


def filled(form: str, parts: dict[str, str]) -> tuple[str, str]:
    """The form up to its last placeholder, with the parts in place, and the rest of it.

    Some servers keep the space between the parts and others strip it. So where the form has space
    beside a part, the part's own gives way.
    """
    pieces = PLACEHOLDERS.split(form)
    for index in range(1, len(pieces), 2):
        before = pieces[index - 1]
        after = pieces[index + 1]
        part = parts[pieces[index]]
        part = part.lstrip(before[len(before.rstrip()) :])
        pieces[index] = part.rstrip(after[: len(after) - len(after.lstrip())])
    return "".join(pieces[:-1]), pieces[-1]
