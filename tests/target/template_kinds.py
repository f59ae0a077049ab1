"""One chat template of each kind, and beside it, in Python, what its model writes.

The two are written apart, so that a test can take the second as the truth about the first.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tests import tiny

ENDS = ["<|end|>", "<|user|>", "<|result|>", "<|return|>", "<|call|>"]
OTHERS = ["<|start|>", "<|assistant|>", "<|channel|>", "<|pause|>", "<think>", "</think>"]


@dataclass(frozen=True)
class Turn:
    reasoning: str
    text: str
    calls: list[dict]  # names and arguments
    thinking: bool  # the request's switch

    def spelled(self, before, after):
        return "".join(
            f"{before}{each['name']} {json.dumps(each['arguments'], ensure_ascii=False)}{after}"
            for each in self.calls
        )

    @property
    def rest(self):
        return self.text + self.spelled("<call>", "</call>") + "<|end|>"


@dataclass(frozen=True)
class Kind:
    template: str
    writes: Callable[[Turn], str]
    is_kept: Callable[[Turn], bool] = lambda turn: True  # whether the log's parts can tell
    reasons: str = "by the switch"  # or "always", or "never"
    is_shown: Callable[[Turn], bool] = lambda turn: True  # in the history of a later turn


@cache
def tokenizer_of(template):
    return tiny.tokenizer(template, ENDS + OTHERS)


STOP_IDS = frozenset(tokenizer_of("").convert_tokens_to_ids(ENDS))
TOOLS = "{% if tools %}<|start|>tools\n{{ tools|tojson }}<|pause|>{% endif %}"
CALL = "{{ c.function.name }} {{ c.function.arguments|tojson }}"
CALLS = "{% for c in m.tool_calls or [] %}<call>" + CALL + "</call>{% endfor %}"
# True for the turns after the last question, whose reasoning most templates keep.
RECENT = "'user' not in messages[loop.index:]|map(attribute='role')"


def turns(block="", opening="", calls=CALLS, content="{{ m.content|trim }}"):
    """In the manner of ChatML. `block` stands before an answer's text, `opening` ends a prompt."""
    return (
        TOOLS + "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}" + block + "{% endif %}" + content + calls + "<|end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n" + opening + "{% endif %}"
    )


def when(condition, text, otherwise=""):
    return "{% if " + condition + " %}{{ " + text + " }}{% else %}" + otherwise + "{% endif %}"


BLOCK = r"'<think>\n' ~ (m.reasoning_content or '') ~ '\n</think>\n\n'"
EMPTY = r"'<think>\n\n</think>\n\n'"
OPEN = r"'<think>\n'"


def after_opening(turn):
    return f"{turn.reasoning}\n</think>\n\n{turn.rest}" if turn.thinking else turn.rest


def by_role_tags(turn):
    block = f"<think>{turn.reasoning}</think>" if turn.thinking else ""
    end = "<|result|>" if turn.calls else "<|user|>"
    return block + turn.text + turn.spelled("<call>", "</call>") + end


def in_channels(turn):
    written = ""
    if turn.reasoning:
        written += f"<|channel|>analysis {turn.reasoning}<|pause|><|start|>assistant"
    if not turn.calls:
        return written + f"<|channel|>final {turn.text}<|return|>"
    if turn.text:
        written += f"<|channel|>commentary {turn.text}<|pause|><|start|>assistant"
    return written + turn.spelled(" to=", "<|call|>")


KINDS = {
    "plain, as Qwen2.5": Kind(turns(), lambda turn: turn.rest, reasons="never"),
    "the model opens its block, as Qwen3": Kind(
        turns(when(RECENT, BLOCK), when("not enable_thinking", EMPTY)),
        lambda turn: "<think>\n" * turn.thinking + after_opening(turn),
    ),
    "the prompt opens the block, as Qwen3.5": Kind(
        turns(when(RECENT, BLOCK), when("enable_thinking", OPEN, "{{ " + EMPTY + " }}")),
        after_opening,
    ),
    "a block only around reasoning, as MiniMax M2": Kind(
        turns(when("m.reasoning_content and " + RECENT, BLOCK), "{{ " + OPEN + " }}"),
        after_opening,
        is_kept=lambda turn: bool(turn.reasoning),
        reasons="always",
    ),
    "no reasoning even in the last turn, as DeepSeek R1": Kind(
        turns("", "{{ " + OPEN + " }}", content="{{ m.content.split('</think>')[-1] }}"),
        after_opening,
        is_kept=lambda turn: False,
        reasons="always",
    ),
    "an empty block in place of reasoning, as DeepSeek V3.1": Kind(
        turns("<think></think>", "<think>" + when("not enable_thinking", "'</think>'")),
        lambda turn: f"{turn.reasoning}</think>" * turn.thinking + turn.rest,
    ),
    "an empty block in the prompt alone, as Gemma 4": Kind(
        turns(when("m.reasoning and m.tool_calls", BLOCK), when("not enable_thinking", EMPTY)),
        lambda turn: f"<think>\n{turn.reasoning}\n</think>\n\n" * bool(turn.reasoning) + turn.rest,
        is_kept=lambda turn: bool(turn.calls) or not turn.reasoning,
    ),
    "the next role's tag ends a turn, as GLM": Kind(
        TOOLS + "{% for m in messages %}"
        "{{ '<|result|>' if m.role == 'tool' else '<|' ~ m.role ~ '|>' }}"
        "{% if m.role == 'assistant' %}<think>"
        + when(RECENT, "m.reasoning_content")
        + "</think>{% endif %}{{ m.content.strip() }}"
        + CALLS
        + "{% endfor %}{% if add_generation_prompt %}<|assistant|>"
        "{% if not enable_thinking %}<think></think>{% endif %}{% endif %}",
        by_role_tags,
    ),
    "channels, and one call a turn, as gpt-oss": Kind(
        TOOLS + "{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.role != 'assistant' %} {{ m.content }}<|pause|>{% else %}"
        "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
        "{% set analysis = m.thinking or (m.tool_calls and m.content) %}"
        "{% if analysis %}<|channel|>analysis {{ analysis }}<|pause|><|start|>assistant{% endif %}"
        "{% if m.tool_calls %}{% set c = m.tool_calls[0] %} to=" + CALL + "<|call|>{% else %}"
        "<|channel|>final {{ m.content }}{{ '<|return|>' if loop.last else '<|pause|>' }}"
        "{% endif %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        in_channels,
        is_kept=lambda turn: not turn.calls or (len(turn.calls) == 1 and not turn.text),
        reasons="always",
        is_shown=lambda turn: (
            len(turn.calls) < 2 and not (turn.calls and turn.text and turn.reasoning)
        ),
    ),
    "the system turn moves, and reasoning is a part, as Mistral": Kind(
        TOOLS + "{% for m in messages if m.role != 'system' %}"
        "{% if not m.content and not m.tool_calls %}{{ raise_exception('empty') }}{% endif %}"
        "{% if m.role == 'assistant' %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}"
        "{{ '[THINK]' ~ p.thinking ~ '[/THINK]' if p.thinking else p.text }}"
        "{% endfor %}{% endif %}" + CALLS + "<|end|>{% else %}[{{ m.role }}]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
        "{{ m.content }}[/]{% endif %}{% endfor %}",
        lambda turn: f"[THINK]{turn.reasoning}[/THINK]" * bool(turn.reasoning) + turn.rest,
    ),
    "a call or text but not both, as Llama 3": Kind(
        turns(content=when("not m.tool_calls", "m.content|trim")),
        lambda turn: turn.rest,
        is_kept=lambda turn: not (turn.calls and turn.text),
        reasons="never",
    ),
    "no tool calls, as SmolLM2": Kind(
        turns(calls=""),
        lambda turn: turn.rest,
        is_kept=lambda turn: not turn.calls,
        reasons="never",
        is_shown=lambda turn: not turn.calls,
    ),
}


def template_like(family):
    (kind,) = [kind for name, kind in KINDS.items() if name.endswith(f"as {family}")]
    return kind.template
