"""Amazon Bedrock's invocation logs, and its Converse API, whose blocks are Anthropic's renamed."""

from typing import Any

from blockdraft.sources.fields import Fields, has_any, object_in, objects_in, only
from blockdraft.sources.shapes.openai_chat import function_tool, result_text
from blockdraft.target.chat import Refused

BLOCKS = ("tooluse", "toolresult", "reasoningcontent")


def has_converse_blocks(message: Fields) -> bool:
    content = message.get("content")
    if not isinstance(content, list):
        return False
    return any(isinstance(block, dict) and has_any(object_in(block), *BLOCKS) for block in content)


def anthropic_block(block: Fields) -> Fields:
    if call := object_in(block.get("tooluse")):
        return {"type": "tool_use", "id": call.get("tooluseid")} | only(call, "name", "input")
    if result := object_in(block.get("toolresult")):
        parts = objects_in(result.get("content"))
        content = [result_text(part["json"]) if "json" in part else part for part in parts]
        return {"type": "tool_result", "tool_use_id": result.get("tooluseid"), "content": content}
    if reasoning := object_in(block.get("reasoningcontent")):
        text = object_in(reasoning.get("reasoningtext")).get("text")
        return {"type": "thinking", "thinking": text}
    return block


def anthropic_message(message: Fields) -> Fields:
    blocks = objects_in(message["content"])
    return message | {"content": [anthropic_block(block) for block in blocks]}


def chat_tools(config: Any) -> list[Fields]:
    tools = []
    for tool in objects_in(object_in(config).get("tools")):
        if spec := object_in(tool.get("toolspec")):
            parameters = object_in(spec.get("input_schema")).get("json")
            function = only(spec, "name", "description") | {"parameters": parameters}
            tools.append(function_tool(function))
    return tools


def is_converse_response(fields: Fields) -> bool:
    return "stop_reason" in fields and "message" in object_in(fields.get("output"))


def is_invocation_log(fields: Fields) -> bool:
    return fields.get("schematype") == "ModelInvocationLog"


def logged_call(fields: Fields) -> Fields:
    request = object_in(fields.get("input")).get("inputbodyjson")
    if request is None:
        raise Refused("its request's body is not in the log")  # a large one goes to S3
    response = object_in(fields.get("output")).get("outputbodyjson")
    return {"request": request, "response": response, "error": fields.get("errorcode")}
