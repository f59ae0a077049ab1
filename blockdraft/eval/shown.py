"""Answers as text, with each token marked by whether the draft guessed it."""

from typing import Any

from blockdraft.inference.loop import Answer
from blockdraft.target.chat import Chat

PROMPT_TOKENS = 200  # the last ones
ANSWER_TOKENS = 1024  # the first ones


def shown(answer: Answer, chat: Chat) -> dict[str, Any]:
    """The prefill's token and the last of each pass count as the target's own."""
    guessed = [False, *(n < count - 1 for count in answer.produced for n in range(count))]
    tokens, pieces, length = answer.tokens[:ANSWER_TOKENS], [], 0
    for count in range(1, len(tokens) + 1):
        text = chat.text(tokens[:count])
        if count < len(tokens):
            text = text.rstrip("\ufffd")  # a character goes with its last byte
        pieces.append([text[length:], guessed[count - 1]])
        length = max(length, len(text))
    prompt = answer.request.prompt
    opening = "…" * (len(prompt) > PROMPT_TOKENS)
    return {"prompt": opening + chat.text(prompt[-PROMPT_TOKENS:]), "tokens": pieces}
