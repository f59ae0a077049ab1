"""MLflow's attributes of a span. Each holds JSON text."""

from typing import Any

from blockdraft.sources.fields import Fields
from blockdraft.sources.shapes.spans import at
from blockdraft.sources.shapes.traces import NO_MODEL_CALL, traced_request, unquoted
from blockdraft.target.chat import Refused


def span_type(attributes: Fields) -> Any:
    return unquoted(at(attributes, "mlflow.spanType"))


def logged_call(attributes: Fields) -> Fields:
    if span_type(attributes) not in ("CHAT_MODEL", "LLM"):
        raise Refused(NO_MODEL_CALL)
    request = traced_request(unquoted(at(attributes, "mlflow.spanInputs")))
    request.setdefault("tools", at(attributes, "mlflow.chat.tools"))
    response = at(attributes, "mlflow.spanOutputs")
    return {"request": request, "response": None if response == "null" else unquoted(response)}
