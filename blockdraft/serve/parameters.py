"""The bodies of the two APIs. Each field is honoured, asks nothing, or is refused by name."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from blockdraft.serve.errors import ApiError
from blockdraft.sources.files.text_files import MAX_DEPTH, is_too_deep

MOST_STOPS = 32
LONGEST_STOP = 256  # characters
LONGEST_NAME = 256
MOST_TOKENS = 2**31
MOST_VALUES = 50_000  # in a body's JSON

# They say who asks, or why, and leave the answer as it is.
DESCRIPTIVE = ("user", "metadata", "safety_identifier", "prompt_cache_key")
# What the server cannot do, each with the values that do not ask for it.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "samplers": (["penalties", "temperature", "top_k", "top_p", "min_p"],),  # llama.cpp's order
    "service_tier": ("auto", "default"),
    "store": (False,),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
}
# Media beside the content, and other servers' ways to ask that a turn be continued.
UNSUPPORTED_IN_MESSAGES = ("audio", "images", "partial", "prefix")


def one_or_more(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def as_prompts(value: Any) -> Any:
    is_one = not isinstance(value, list) or (value and isinstance(value[0], int))
    return [value] if is_one else value


def as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Prediction(Strict):
    type: Literal["content"]
    content: Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(as_parts)]

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)


class Function(Strict):
    model_config = ConfigDict(extra="allow")  # the template shows them to the model

    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: Literal[False] = False  # nothing holds the model to the schema


class Tool(Strict):
    model_config = ConfigDict(extra="allow")

    type: Literal["function"]
    function: Function


class Message(Strict):
    """The readers of logs check the rest, and take it to the template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    tool_calls: list[dict[str, Any]] = Field([], fail_fast=True)

    @model_validator(mode="after")
    def has_content(self) -> Self:
        may_lack = self.role == "assistant" and self.content is None
        if not (may_lack or isinstance(self.content, str | list)):
            raise ValueError("its content must be text or a list of parts")
        return self

    @model_validator(mode="after")
    def asks_only_for_text(self) -> Self:
        for key in UNSUPPORTED_IN_MESSAGES:
            if (self.model_extra or {}).get(key):
                raise ValueError(f"this server does not support its key {key}")
        return self


Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]


class Parameters(Strict):
    """Those that both APIs take, with OpenAI's defaults."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1, le=MOST_TOKENS)
    n: int = Field(1, ge=1, le=MOST_TOKENS)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Stop], Field(max_length=MOST_STOPS), BeforeValidator(one_or_more)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prediction: Prediction | None = None
    # vLLM's and llama.cpp's:
    top_k: int = Field(0, ge=-1, le=MOST_TOKENS)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    cache_salt: str | None = Field(None, max_length=LONGEST_NAME)
    cache_prompt: bool = True

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        check_neutral(fields)
        asked = {k: v for k, v in fields.items() if k not in NEUTRAL and k not in DESCRIPTIVE}
        try:
            return cls.model_validate(asked)
        except ValidationError as error:
            raise refusal(error) from None

    def either(self, name: str, other: str) -> Any:
        """A parameter that has two names."""
        values = {getattr(self, name), getattr(self, other)} - {None}
        if len(values) > 1:
            raise ApiError(f"{name} and {other} differ. Give one of them.", other)
        return next(iter(values), None)


class ChatParameters(Parameters):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1, le=MOST_TOKENS)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] = {}


class CompletionParameters(Parameters):
    prompt: Annotated[list[Any], Field(min_length=1), BeforeValidator(as_prompts)]
    suffix: str | None = None


def has_more_values(body: bytes, most: int) -> bool:
    """Told from the punctuation. Parsing a million values would hold up every other thread."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * most:  # a value has up to two, and so has its key
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return sum(map(outside_strings.count, (b",", b"[", b"{"))) > most


def read_fields(body: bytes, max_length: int) -> dict[str, Any]:
    most = MOST_VALUES + max_length  # a prompt may be a list of token ids
    if has_more_values(body, most):
        raise ApiError(f"The body holds more than {most:,} JSON values. Shorten it.")
    too_deep = ApiError(f"The body is nested more than {MAX_DEPTH} deep.")
    try:
        fields = json.loads(body.decode("utf-8-sig"))
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise ApiError("The body is not valid JSON in UTF-8.") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    if is_too_deep(fields):
        raise too_deep
    return fields


def check_neutral(fields: dict[str, Any]) -> None:
    for name, allowed in NEUTRAL.items():
        value = fields.get(name)
        asks_for_logprobs = name == "logprobs" and value is not False  # 0 asks for the token's own
        if value is not None and (value not in allowed or asks_for_logprobs):
            raise ApiError(
                f"This server takes {name} only as {json.dumps(allowed[0])}. Remove it.",
                name,
                "unsupported_parameter",
            )


def refusal(error: ValidationError) -> ApiError:
    """For the first fault, whose place is spelled as OpenAI spells it: `messages[0].role`."""
    fault = error.errors(include_input=False, include_url=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
    param = "".join(steps).removeprefix(".")[:LONGEST_NAME] or None
    if fault["type"] == "extra_forbidden":
        message = f"This server does not support {param}. Remove it."
        return ApiError(message, param, "unsupported_parameter")
    reason = fault["msg"].removeprefix("Value error, ")
    return ApiError(f"Invalid {param or 'body'}: {reason}.", param, "invalid_value")
