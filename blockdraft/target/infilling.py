"""Fill-in-the-middle: how each family of code models is asked for the text of a gap."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class InfillFormat:
    prefix: str  # the token before the text that precedes the gap
    suffix: str  # the token before the text that follows it
    middle: str = ""  # the token after which the model writes
    suffix_first: bool = False
    space: str = ""  # that SentencePiece puts before a text, here before the prefix alone
    end: str | None = None  # the token that closes the gap, where that is not the end of text

    @property
    def tokens(self) -> list[str]:
        return [token for token in (self.prefix, self.suffix, self.middle, self.end) if token]

    def prompt(self, before: str, after: str) -> str:
        prefix = self.prefix + self.space + before
        suffix = self.suffix + after
        if self.suffix_first:
            return suffix + prefix + self.middle
        return prefix + suffix + self.middle


FORMATS = (
    # CodeGemma. It comes before Qwen, whose three tokens it shares.
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", end="<|file_separator|>"),
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4
    InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    InfillFormat("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek  # noqa: RUF001
    InfillFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>", space=" ", end="▁<EOT>"),  # Code Llama
    InfillFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed
    InfillFormat("[PREFIX]", "[SUFFIX]", suffix_first=True),  # Codestral
)


def token_id(tokenizer: Any, token: str) -> int | None:
    """None if the vocabulary lacks it, where a tokenizer would answer with its unknown token."""
    found = tokenizer.convert_tokens_to_ids(token)
    if found is None or tokenizer.convert_ids_to_tokens(found) != token:
        return None
    return found


def infill_format(tokenizer: Any) -> InfillFormat | None:
    for each in FORMATS:
        if all(token_id(tokenizer, token) is not None for token in each.tokens):
            return each
    return None
