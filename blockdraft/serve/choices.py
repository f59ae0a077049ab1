"""One choice of a reply, as its tokens come. A whole reply is made of the same parts."""

from collections import deque

from blockdraft.inference.text import Detokenizer
from blockdraft.serve.errors import server_fault
from blockdraft.serve.parsing import AnswerParser, Call, Part, Text
from blockdraft.serve.prompts import Prepared, ServedModel
from blockdraft.serve.scheduler import Generation, Progress

CONTEXT_TOKENS = 4  # of a prompt, which decide how the first token of its answer reads


class Choice:
    def __init__(self, model: ServedModel, prepared: Prepared, generation: Generation) -> None:
        self.model = model
        self.stops = prepared.stops
        self.is_chat = prepared.is_chat
        self.has_one_call = prepared.has_one_call
        self.generation = generation
        self.parser = None
        if prepared.is_chat and model.answer_format is not None:
            prompt = generation.request.prompt
            self.parser = AnswerParser(model.answer_format, prompt, prepared.tools)
        self.progress = Progress()  # as far as it has been read
        self.has_calls = False
        self.detokenizer = Detokenizer(model.chat)
        # Stop strings are sought in the text without special tokens. So the parser's markers are
        # kept apart, each with its place in that text.
        self.text = ""
        self.markers: deque[tuple[int, str]] = deque()
        self.shown = 0  # characters

    @property
    def finish_reason(self) -> str | None:
        reason = self.progress.finish_reason
        is_whole = reason == "stop" or (reason == "length" and self.has_one_call)
        return "tool_calls" if self.has_calls and is_whole else reason

    def read(self) -> list[Part]:
        """What has come since the last call."""
        before = self.progress
        self.progress = now = self.generation.progress
        if now.finish_reason == "error":
            raise server_fault()
        if now == before:
            return []
        tokens = self.generation.tokens[: now.token_count]
        end_token = tokens.pop() if tokens and tokens[-1] in self.model.stop_ids else None
        if tokens and tokens[-1] in self.stops.special_ids:
            tokens.pop()
        self._decode(tokens[before.token_count :])
        if now.finish_reason is None:
            text = self._show(len(self.text) - self.stops.begun_stop(self.text[self.shown :]))
        else:
            self.text = self.stops.text(tokens)
            text = self._show(len(self.text))

        if self.parser is None:
            if tokens and not (self.is_chat or before.token_count):
                text = self._lost_space(tokens[0]) + text
            return [Text("content", text)] if text else []
        parts = self.parser.feed(text)
        if now.finish_reason is not None:
            parts += self.parser.finish(end_token)
        return self._allowed(parts)

    def _allowed(self, parts: list[Part]) -> list[Part]:
        """All, or with `parallel_tool_calls: false` those up to the answer's first call."""
        allowed = []
        for part in parts:
            if self.has_calls and self.has_one_call:
                break
            allowed.append(part)
            self.has_calls |= isinstance(part, Call)
        return allowed

    def _decode(self, tokens: list[int]) -> None:
        for token in tokens:
            self.text += self.detokenizer.step(token)
            if self.parser is not None and token in self.parser.markers:
                self.markers.append((len(self.text), self.parser.markers[token]))

    def _show(self, end: int) -> str:
        """The text up to `end` that is not yet shown, with its markers."""
        pieces = []
        while self.markers and self.markers[0][0] <= end:
            place, marker = self.markers.popleft()
            pieces += [self.text[self.shown : place], marker]
            self.shown = place
        pieces.append(self.text[self.shown : end])
        self.shown = end
        return "".join(pieces)

    def _lost_space(self, first: int) -> str:
        """SentencePiece drops the space that begins a text, but a completion continues one."""
        chat = self.model.chat
        context = self.generation.request.prompt[-CONTEXT_TOKENS:]
        has_lost = chat.text([*context, first]) == f"{chat.text(context)} {chat.text([first])}"
        return " " if has_lost else ""
