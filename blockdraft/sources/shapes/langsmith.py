"""LangSmith's runs, from its API or its bulk export."""

from blockdraft.sources.fields import Fields, has_any, object_in
from blockdraft.sources.shapes.traces import NO_MODEL_CALL, settings_in, traced_request
from blockdraft.target.chat import Refused


def is_run(fields: Fields) -> bool:
    return "run_type" in fields and has_any(fields, "inputs", "trace_id")


def logged_call(run: Fields) -> Fields:
    if run["run_type"] not in ("llm", "chat_model"):
        raise Refused(NO_MODEL_CALL)
    extra = object_in(run.get("extra"))
    request = settings_in(extra.get("invocation_params")) | traced_request(run.get("inputs"))
    # A run's `session_id` names its project. A conversation's id is in the metadata.
    return {
        "request": request,
        "response": object_in(run.get("outputs")) or None,
        "error": run.get("error"),
        "metadata": extra.get("metadata"),
    }
