"""Write the table in docs/targets.md from the families that the tests run."""

import re
import sys
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).with_suffix(".md")
HEADER = "| Family | `model_type` | vLLM | SGLang | llama.cpp |\n|---|---|---|---|---|\n"
TABLE = re.compile(r"^\| Family \|.*\n(\|.*\n)+", re.MULTILINE)
BY_TRANSFORMERS = "With `--model-impl transformers`"
# Whether vLLM, SGLang and llama.cpp give a draft the target's features. Read from their sources.
ENGINES = {
    "Llama 2 and 3": ("Yes", "Yes", "Yes"),
    "Llama 4": ("Yes", "No", "No"),
    "Mistral": ("Yes", "Yes", "Yes"),
    "Mistral Small 3": ("Yes", "No", "No"),
    "Ministral 3": ("Yes", "No", "No"),
    "Mistral Small 4": ("Not checked", "No", "No"),
    "Qwen2 and 2.5": ("Yes", "No", "No"),
    "Qwen2.5-VL": ("Yes", "No", "No"),
    "Qwen3 and its MoE": ("Yes", "Yes", "Yes"),
    "Qwen3-VL": ("Yes", "Yes", "Yes"),
    "Qwen3-VL MoE": ("Yes", "Yes", "No"),
    "Qwen3-Next": ("Yes", "Yes", "Yes"),
    "Qwen3.5 and its MoE": ("Yes", "Yes", "Yes"),
    "Gemma 1 to 3": ("With `--format vllm` and `--model-impl transformers`", "No", "No"),
    "Gemma 4": ("Yes", "Yes", "Yes"),
    "GPT-2": ("No", "No", "No"),
    "gpt-oss": ("Yes", "Yes", "Yes"),
    "DeepSeek-V3": ("Yes", "Yes", "No"),
    "Kimi K2.5": ("Yes", "Yes", "No"),
    "Kimi-VL": ("No", "No", "No"),
    "GLM-4": (BY_TRANSFORMERS, "No", "No"),
    "GLM-4.5 to 4.7": (BY_TRANSFORMERS, "No", "No"),
    "MiniMax-M2": ("Yes", "No", "Yes"),
    "Phi-3 and Phi-4": ("Yes", "Yes", "No"),
    "Granite 3": ("Yes", "No", "Yes"),
}


def table() -> str:
    model_types: dict[str, list[str]] = {}
    for family in import_module("tests.families").FAMILIES.values():
        model_types.setdefault(family.title, []).append(f"`{family.model_type}`")
    rows = []
    for title, listed in model_types.items():
        cells = title, ", ".join(dict.fromkeys(listed)), *ENGINES[title]
        rows.append(f"| {' | '.join(cells)} |\n")
    return HEADER + "".join(rows)


def page() -> str:
    before, *_, after = TABLE.split(PAGE.read_text())
    return before + table() + after


if __name__ == "__main__":
    sys.path.insert(0, str(PAGE.resolve().parent.parent))  # the tests are not installed
    PAGE.write_text(page())
