"""Claude Code's session logs, under ~/.claude/projects.

Each line names its parent, so a file is a forest. A rewind starts a branch, and a compaction or a
subagent's sidechain starts a tree. Each path that ends in an answer is one conversation.

An answer has a line for each of its blocks, and the results of parallel tool calls hang from
different ones. Those lines are all gathered in one node, so that they do not look like branches.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from blockdraft.sources.fields import Fields, has_any, kind_of, object_in
from blockdraft.sources.shapes.anthropic import blocks_of
from blockdraft.sources.shapes.transcripts import Line, Transcript


@dataclass(eq=False)
class Node:
    where: str
    role: str
    parent: "Node | None"
    session_id: object
    blocks: list[Fields] = field(default_factory=list)
    results: list[Line] = field(default_factory=list)  # of an answer's tool calls
    stop_reason: object = None


def is_message(fields: Fields) -> bool:
    return kind_of(fields) in ("user", "assistant") and isinstance(fields.get("message"), dict)


def is_line(fields: Fields) -> bool:
    """Most lines are notes for the interface, which the model never sees."""
    has_id = has_any(fields, "uuid", "session_id", "leafuuid", "messageid", "agentid")
    return is_message(fields) or ("type" in fields and has_id and "role" not in fields)


class Forest:
    def __init__(self) -> None:
        self.by_uuid: dict[str, Node | None] = {}
        self.answers: dict[str, Node] = {}  # by the message's id
        self.callers: dict[str, Node] = {}  # by the tool call's id
        self.latest: dict[str, Node | None] = {}  # of each agent

    def add(self, line: Line, is_linked: bool) -> None:
        fields = line.fields
        uuid = str(fields.get("uuid", line.where))
        if uuid in self.by_uuid:  # a resumed session may repeat lines
            return
        # The output of `claude -p --output-format stream-json` has no links, only an order.
        agent = str([fields.get("session_id"), fields.get("parent_tool_use_id")])
        if is_linked:
            node = self.by_uuid.get(str(fields.get("parentuuid")))
        else:
            is_compaction = fields.get("subtype") == "compact_boundary"
            node = None if is_compaction else self.latest.get(agent)
        if is_message(fields):
            add = self.add_answer if kind_of(fields) == "assistant" else self.add_user
            node = add(line, node)
        self.by_uuid[uuid] = node
        self.latest[agent] = node

    def add_answer(self, line: Line, parent: Node | None) -> Node | None:
        message = object_in(line.fields["message"])
        if message.get("model") == "<synthetic>" or line.fields.get("isapierrormessage"):
            return parent  # Claude Code's own words
        key = str(message.get("id") or line.where)
        if key not in self.answers:
            session_id = line.fields.get("session_id")
            self.answers[key] = Node(line.where, "assistant", parent, session_id)
        node = self.answers[key]
        node.stop_reason = message.get("stop_reason", node.stop_reason)
        for block in blocks_of(message.get("content")):
            node.blocks.append(block)
            if kind_of(block) == "tool_use":
                self.callers[str(block.get("id"))] = node
        return node

    def add_user(self, line: Line, parent: Node | None) -> Node | None:
        blocks = []
        for block in blocks_of(object_in(line.fields["message"]).get("content")):
            # Once, since a rewind may give a call another result on another branch.
            caller = self.callers.pop(str(block.get("tool_use_id")), None)
            if caller is None:
                blocks.append(block)
            else:
                caller.results.append(Line(line.where, {"role": "user", "content": [block]}))
        if not blocks:
            return parent
        return Node(line.where, "user", parent, line.fields.get("session_id"), blocks)

    def last_answers(self) -> list[Node]:
        """Those that end a path, and those that were cut short, which only a last turn can be."""
        followed = set()
        for answer in self.answers.values():
            node = answer.parent
            while node is not None and node not in followed:
                followed.add(node)
                node = node.parent
        return [
            answer
            for answer in self.answers.values()
            if answer not in followed or answer.stop_reason == "max_tokens"
        ]


def turns_up_to(answer: Node) -> list[Line]:
    path = []
    node: Node | None = answer
    while node is not None:
        path.append(node)
        node = node.parent
    turns: list[Line] = []
    for node in reversed(path):
        if node.parent and node.role == node.parent.role == "user":  # they are sent as one message
            turns[-1].fields["content"] += node.blocks
        else:
            turns.append(Line(node.where, {"role": node.role, "content": list(node.blocks)}))
        if node is not answer:
            turns += node.results
    return turns


def transcripts(lines: list[Line]) -> Iterator[Transcript]:
    forest = Forest()
    is_linked = any("parentuuid" in line.fields for line in lines)
    for line in lines:
        forest.add(line, is_linked)
    for answer in forest.last_answers():
        settings = {"session_id": answer.session_id, "finish_reason": answer.stop_reason}
        yield Transcript(turns_up_to(answer), settings)
