"""One exchange, as each API, gateway, tracer and agent writes it.

The user asks, the model calls a tool, the tool replies, and the model says what it found.
"""

import json

SCHEMA = {"type": "object", "properties": {"Path": {"type": "string"}}}
LS = {"name": "ls", "description": "List", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": LS}]
ARGUMENTS = {"Path": "/"}
TEXT_ARGUMENTS = json.dumps(ARGUMENTS)


def turns(arguments):
    call = {"id": "ls", "type": "function", "function": {"name": "ls", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "List"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "a.py", "tool_call_id": "ls"},
        {"role": "assistant", "content": "One file"},
    ]


EXPECTED = turns(ARGUMENTS)
*HISTORY, ANSWER = turns(TEXT_ARGUMENTS)
CHAT_REQUEST = {"messages": HISTORY, "tools": TOOLS}
CHAT_RESPONSE = {"choices": [{"message": ANSWER, "finish_reason": "stop"}]}


def as_events(events):
    return "".join(f"event: {each['type']}\r\ndata: {json.dumps(each)}\r\n\r\n" for each in events)


def text(words, kind="text"):
    return {"type": kind, "text": words}


def tool_use(call_id="ls"):
    return {"type": "tool_use", "id": call_id, "name": "ls", "input": ARGUMENTS}


def tool_result(call_id="ls", content="a.py"):
    return {"type": "tool_result", "tool_use_id": call_id, "content": [text(content)]}


ANTHROPIC_REQUEST = {
    "system": [text("Be brief") | {"cache_control": {"type": "ephemeral"}}],
    "tools": [
        {"name": "ls", "description": "List", "input_schema": SCHEMA},
        {"type": "web_search_20250305", "name": "web_search"},
    ],
    "messages": [
        {"role": "user", "content": "List"},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, tool_use()]},
        {"role": "user", "content": [tool_result()]},
    ],
}
ANTHROPIC_RESPONSE = {"type": "message", "role": "assistant", "content": [text("One file")]}


def anthropic_stream(block, kind, key, pieces, stop_reason="end_turn"):
    deltas = [{"type": kind, key: piece} for piece in pieces]
    return [
        {"type": "message_start", "message": {"role": "assistant", "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "ping"},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop_reason}},
        {"type": "message_stop"},
    ]


ANTHROPIC_STREAM = anthropic_stream(text(""), "text_delta", "text", ["One", " file"])


def item(role, words):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [text(words, kind)]}


ITEMS = [
    item("user", "List"),
    {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "x"},
    {"type": "function_call", "call_id": "ls", "name": "ls", "arguments": TEXT_ARGUMENTS},
    {"type": "function_call_output", "call_id": "ls", "output": "a.py"},
]
ANSWER_ITEM = item("assistant", "One file")
RESPONSES_REQUEST = {
    "instructions": "Be brief",
    "input": ITEMS,
    "tools": [{"type": "function", **LS}, {"type": "web_search"}],
}
RESPONSES_RESPONSE = {"object": "response", "status": "completed", "output": [ANSWER_ITEM]}
RESPONSES_STREAM = [
    {"type": "response.created", "response": {"status": "in_progress", "output": []}},
    {"type": "response.output_item.added", "output_index": 0, "item": item("assistant", "")},
    {"type": "response.output_text.delta", "output_index": 0, "delta": "One"},
    {"type": "response.output_text.delta", "output_index": 0, "delta": " file"},
    {"type": "response.output_item.done", "output_index": 0, "item": ANSWER_ITEM},
    {"type": "response.completed", "response": RESPONSES_RESPONSE},
]

GEMINI_REQUEST = {
    "systemInstruction": {"parts": [{"text": "Be brief"}]},
    "tools": [{"functionDeclarations": [LS]}],
    "contents": [
        {"parts": [{"text": "List"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "ls", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "ls", "response": "a.py"}}]},
    ],
}


def candidate(words, **more):
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": words}]}, **more}]}


CONVERSE_REQUEST = {
    "system": [{"text": "Be brief"}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {
        "tools": [
            {"toolSpec": {"name": "ls", "description": "List", "inputSchema": {"json": SCHEMA}}}
        ]
    },
    "messages": [
        {"role": "user", "content": [{"text": "List"}]},
        {
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": "ls", "name": "ls", "input": ARGUMENTS}}],
        },
        {
            "role": "user",
            "content": [{"toolResult": {"toolUseId": "ls", "content": [{"text": "a.py"}]}}],
        },
    ],
}
CONVERSE_RESPONSE = {
    "output": {"message": {"role": "assistant", "content": [{"text": "One file"}]}},
    "stopReason": "end_turn",
}


def bedrock_log(request, response):
    bodies = {"input": {"inputBodyJson": request}, "output": {"outputBodyJson": response}}
    return {"schemaType": "ModelInvocationLog"} | bodies


def serialized(name, content, **more):
    path = ["langchain", "schema", "messages", name]
    return {"lc": 1, "type": "constructor", "id": path, "kwargs": {"content": content, **more}}


LANGCHAIN_HISTORY = [
    serialized("SystemMessage", "Be brief"),
    {"type": "human", "data": {"content": "List"}},
    serialized(
        "AIMessage", [tool_use()], tool_calls=[{"name": "ls", "args": ARGUMENTS, "id": "ls"}]
    ),
    {"type": "tool", "content": "a.py", "tool_call_id": "ls"},
]


def observation(request, response, kind="GENERATION"):
    return {"id": "o", "type": kind, "input": json.dumps(request), "output": json.dumps(response)}


def span(attributes):
    return {
        "context": {"span_id": "0x1"},
        "status": {"status_code": "OK"},
        "attributes": attributes,
    }


def otlp(*spans):
    listed = [
        {
            "spanId": "1",
            "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in each.items()],
        }
        for each in spans
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": listed}]}]}


def parts(role, **part):
    return {"role": role, "parts": [part]}


GENAI = {
    "gen_ai.operation.name": "chat",
    "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief"}]),
    "gen_ai.tool.definitions": json.dumps([{"type": "function", **LS}]),
    "gen_ai.input.messages": json.dumps(
        [
            parts("user", type="text", content="List"),
            parts("assistant", type="tool_call", id="ls", name="ls", arguments=ARGUMENTS),
            parts("tool", type="tool_call_response", id="ls", response="a.py"),
        ]
    ),
    "gen_ai.output.messages": json.dumps([parts("assistant", type="text", content="One file")]),
}


def flattened(prefix, messages, call_keys):
    """`prefix` and `call_keys` are patterns of attributes' names."""
    attributes = {}
    for number, message in enumerate(messages):
        values = {key: value for key, value in message.items() if key != "tool_calls" and value}
        if "tool_calls" in message:
            values |= dict(zip(call_keys, ("ls", "ls", TEXT_ARGUMENTS), strict=True))
        attributes |= {prefix.format(number) + key: value for key, value in values.items()}
    return attributes


OPENLLMETRY = {
    "llm.request.type": "chat",
    "llm.request.functions.0.name": "ls",
    "llm.request.functions.0.description": "List",
    "llm.request.functions.0.parameters": json.dumps(SCHEMA),
    **flattened(
        "gen_ai.prompt.{}.", HISTORY, [f"tool_calls.0.{key}" for key in ("id", "name", "arguments")]
    ),
    **flattened("gen_ai.completion.{}.", [ANSWER], []),
}
CALL_KEYS = [f"tool_calls.0.tool_call.{k}" for k in ("id", "function.name", "function.arguments")]
OPENINFERENCE = {
    "openinference.span.kind": "LLM",
    "llm.tools.0.tool.json_schema": json.dumps(TOOLS[0]),
    **flattened("llm.input_messages.{}.message.", HISTORY, CALL_KEYS),
    **flattened("llm.output_messages.{}.message.", [ANSWER], []),
}
MLFLOW = {
    "mlflow.spanType": '"CHAT_MODEL"',
    "mlflow.spanInputs": json.dumps(CHAT_REQUEST),
    "mlflow.spanOutputs": json.dumps(CHAT_RESPONSE),
}


def logged(request, response):
    return {"request": request, "response": response}


# Each is one record, and holds the tools.
CALLS = {
    "anthropic": logged(ANTHROPIC_REQUEST, ANTHROPIC_RESPONSE),
    "anthropic in cells": logged(json.dumps(ANTHROPIC_REQUEST), json.dumps(ANTHROPIC_RESPONSE)),
    "anthropic stream": logged(ANTHROPIC_REQUEST, ANTHROPIC_STREAM),
    "anthropic events": logged(ANTHROPIC_REQUEST, as_events(ANTHROPIC_STREAM)),
    "responses": logged(RESPONSES_REQUEST, RESPONSES_RESPONSE),
    "responses stream": logged(RESPONSES_REQUEST, RESPONSES_STREAM),
    "responses events": logged(RESPONSES_REQUEST, as_events(RESPONSES_STREAM)),
    "responses stream that ends bare": logged(
        RESPONSES_REQUEST, [*RESPONSES_STREAM[:-1], {"type": "response.completed"}]
    ),
    "gemini": logged(GEMINI_REQUEST, candidate("One file", finishReason="STOP")),
    "gemini stream": logged(
        GEMINI_REQUEST, [candidate("One"), candidate(" file", finishReason="STOP")]
    ),
    "bedrock converse": bedrock_log(CONVERSE_REQUEST, CONVERSE_RESPONSE),
    "bedrock invoke": bedrock_log(ANTHROPIC_REQUEST, ANTHROPIC_STREAM),
    "langfuse": observation(CHAT_REQUEST, ANSWER),
    "langfuse responses": observation(RESPONSES_REQUEST, ANSWER_ITEM),
    "langfuse langchain": observation(
        [*HISTORY, {"role": "tool", "content": TOOLS[0]}], "One file"
    ),
    "langfuse trace": {
        "id": "t",
        "input": "List",
        "observations": [observation(CHAT_REQUEST, ANSWER)],
    },
    "langsmith": {
        "run_type": "llm",
        "inputs": {"messages": [LANGCHAIN_HISTORY]},
        "outputs": {"generations": [[{"message": serialized("AIMessageChunk", "One file")}]]},
        "extra": {"invocation_params": {"tools": TOOLS}},
    },
    "litellm payload": {
        "call_type": "acompletion",
        "messages": HISTORY,
        "model_parameters": {"tools": TOOLS},
        "response": CHAT_RESPONSE,
    },
    "litellm spend log": {
        "call_type": "aresponses",
        "messages": "{}",
        "proxy_server_request": json.dumps(RESPONSES_REQUEST),
        "response": json.dumps(RESPONSES_RESPONSE),
    },
    "helicone": {
        "request_body": CHAT_REQUEST,
        "response_body": CHAT_RESPONSE,
        "response_status": 200,
    },
    "portkey": logged(CHAT_REQUEST, CHAT_RESPONSE) | {"trace_id": "t", "response_status_code": 200},
    "openpipe": {"input": CHAT_REQUEST, "output": CHAT_RESPONSE},
    "genai": span(GENAI),
    "genai otlp": otlp(GENAI),
    "openllmetry": span(OPENLLMETRY),
    "openinference": otlp(OPENINFERENCE),
    "phoenix row": {
        "context.span_id": "1",
        "span_kind": "LLM",
        "attributes.input.value": json.dumps(CHAT_REQUEST),
        "attributes.llm.output_messages": [
            {"message.role": "assistant", "message.content": "One file"}
        ],
    },
    "mlflow": {"info": {}, "data": {"spans": [{"span_id": "1", "attributes": MLFLOW}]}},
    "openhands completion": {
        "messages": HISTORY,
        "kwargs": {"tools": TOOLS},
        "response": CHAT_RESPONSE,
    },
}


def claude_line(uuid, parent, role, content, **message):
    line = {"parentUuid": parent, "uuid": uuid, "type": role, "sessionId": "s"}
    return line | {"message": {"role": role, "content": content, **message}}


def rollout_line(payload, kind="response_item"):
    return {"timestamp": "now", "type": kind, "payload": payload}


def event(number, source, **more):
    return {"id": number, "timestamp": "now", "source": source, **more}


CALL_METADATA = {
    "tool_call_id": "ls",
    "model_response": {"id": "r", "choices": [{"message": HISTORY[2]}]},
}
OPENHANDS_EVENTS = [
    event(0, "agent", action="system", args={"content": "Be brief"}),
    event(1, "user", action="message", args={"content": "List"}),
    event(2, "environment", observation="agent_state_changed", content=""),
    event(3, "agent", action="run", tool_call_metadata=CALL_METADATA),
    event(4, "agent", observation="run", content="a.py", tool_call_metadata=CALL_METADATA),
    event(5, "agent", action="message", args={"content": "One file"}),
]
SWE_RESULT = {"role": "tool", "content": "a.py", "tool_call_ids": ["ls"]}

# Each is a file's records. None holds the tools, and some lack the system turn.
TRAJECTORIES = {
    "mini-swe-agent": [{"messages": [*HISTORY, ANSWER, {"role": "exit", "content": "a patch"}]}],
    "mini-swe-agent responses": [
        {
            "messages": [
                ITEMS[0],
                {"object": "response", "output": ITEMS[1:3]},
                ITEMS[3],
                RESPONSES_RESPONSE,
            ]
        }
    ],
    "swe-agent": [{"trajectory": [], "history": [*HISTORY[:3], SWE_RESULT, ANSWER]}],
    "cline": [*ANTHROPIC_REQUEST["messages"], {"role": "assistant", "content": [text("One file")]}],
    "claude code": [
        {"type": "summary", "summary": "Listing", "leafUuid": "4"},
        claude_line("1", None, "user", "List"),
        claude_line("2", "1", "assistant", [tool_use()], id="a"),
        {"type": "progress", "uuid": "p", "parentUuid": "2"},
        claude_line("3", "p", "user", [tool_result()]),
        claude_line("4", "3", "assistant", [text("One file")], id="b"),
        claude_line("5", "4", "user", "/exit"),
        claude_line("6", "5", "assistant", [text("No response requested.")], model="<synthetic>"),
    ],
    "claude code stream": [
        {"type": "system", "subtype": "init", "session_id": "s"},
        *({"type": each["role"], "message": each} for each in ANTHROPIC_REQUEST["messages"]),
        {"type": "assistant", "message": ANTHROPIC_RESPONSE},
    ],
    "codex": [
        rollout_line({"id": "s", "base_instructions": {"text": "Be brief"}}, "session_meta"),
        rollout_line({"type": "user_message", "message": "List"}, "event_msg"),
        *map(rollout_line, [*ITEMS, {"type": "ghost_snapshot"}, ANSWER_ITEM]),
    ],
    "openhands": OPENHANDS_EVENTS,
    "openhands evaluation": [{"instruction": "List", "history": OPENHANDS_EVENTS}],
    "openhands sdk": [
        event("0", "agent", kind="SystemPromptEvent", system_prompt=text("Be brief")),
        event("1", "user", kind="MessageEvent", llm_message=HISTORY[1]),
        event(
            "2",
            "agent",
            kind="ActionEvent",
            tool_name="ls",
            tool_call_id="ls",
            tool_call={"arguments": TEXT_ARGUMENTS},
        ),
        event(
            "3",
            "environment",
            kind="ObservationEvent",
            tool_call_id="ls",
            observation={"content": [text("a.py")]},
        ),
        event("4", "agent", kind="MessageEvent", llm_message=ANSWER),
    ],
}
