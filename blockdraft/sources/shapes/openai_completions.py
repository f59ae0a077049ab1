"""OpenAI's completions API, whose prompts are raw text that no chat template wraps."""

from collections import defaultdict
from typing import Any

from blockdraft.sources.fields import Fields, first_object, has_any, object_in, objects_in

# Ollama's generate API has a `prompt` too, but applies the template unless `raw` is set.
TEMPLATED_ENDPOINTS = ("/chat/completions", "/api/generate")
SAMPLING_KEYS = ("max_tokens", "temperature", "top_p", "n", "stop")


def suffix_of(fields: Fields) -> str | None:
    suffix = fields.get("suffix")
    return suffix if suffix and isinstance(suffix, str) else None


def is_completion(fields: Fields, endpoint: str, response: Fields, body: Fields) -> bool:
    """Whether a record's `prompt` went to this API, as against being a dataset's question.

    `response` is the logged response or its first chunk. `body` holds the fields that were
    logged as a request's body, if any.
    """
    if suffix_of(fields) or fields.get("raw") is True:
        return True
    if endpoint.endswith(TEMPLATED_ENDPOINTS):
        return False
    if endpoint.endswith("/completions") or response.get("object") == "text_completion":
        return True
    if "body" in response:
        response = object_in(response["body"])
    if choice := first_object(response.get("choices")):
        return not has_any(choice, "message", "delta")
    if has_any(response, "role", "message", "done") or has_any(fields, "system", "tools"):
        return False
    if body:  # an application's own API may take a `prompt` too
        return has_several_prompts(body) or ("model" in body and not endpoint)
    # A bare request. A dataset that notes these settings has a plain answer too.
    has_answer = has_any(fields, "completion", "response", "output", "answer")
    settings = SAMPLING_KEYS if has_several_prompts(fields) else ("max_tokens",)
    return "model" in fields and has_any(fields, *settings) and not has_answer


def has_several_prompts(fields: Fields) -> bool:
    prompts = fields.get("prompt")
    if not isinstance(prompts, list) or len(prompts) < 2:
        return False
    return all(isinstance(prompt, str) for prompt in prompts)


def first_samples(fields: Fields, chunks: list[Fields]) -> list[list[Fields]]:
    """For each prompt, its first choice from each chunk. Each prompt has `n` choices in a row."""
    samples = fields.get("n")
    if not isinstance(samples, int) or samples < 1:
        samples = 1
    by_index: dict[str, list[Any]] = defaultdict(list)
    for chunk in chunks:
        for position, choice in enumerate(objects_in(chunk.get("choices"))):
            by_index[str(choice.get("index", position))].append(choice | {"index": 0})
    return [by_index[str(number * samples)] for number in range(len(fields["prompt"]))]
