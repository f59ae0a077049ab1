"""The prefix cache: what the target computed for earlier requests, found again by their tokens.

It is a radix tree, so a prefix that several texts share is stored once. It holds the target's KV
and its features, and nothing that a draft made, so it can pass from one engine to the next.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from blockdraft.target.cache import State

NODE_TOKENS = 256  # at most, which bounds what a split copies and what an eviction loses
NODE_OVERHEAD = 2048  # bytes of Python's objects
TOKEN_OVERHEAD = 40
STATES_PER_BRANCH = 3  # the newest; a conversation goes on from one of them


Key = Hashable  # a token id, or at position 0 a salt with it


def salted(ids: list[int], salt: str | None) -> list[Key]:
    """Texts with different salts differ from their first tokens on."""
    return [(salt, ids[0]), *ids[1:]] if ids else []


class Computed(NamedTuple):
    """For consecutive tokens."""

    kv: list[Tensor]  # for each pool of a `KVCache`: [tensors, heads, tokens, dim]
    features: Tensor  # [tokens, taps * hidden], on the host

    @property
    def length(self) -> int:
        return len(self.features)

    def part(self, start: int, stop: int | None = None) -> "Computed":
        return Computed([each[:, :, start:stop] for each in self.kv], self.features[start:stop])

    def copy(self) -> "Computed":
        return Computed([each.clone() for each in self.kv], self.features.clone())


class Prefix(NamedTuple):
    parts: list[Computed]  # from position 0 on
    state: State | None  # of recurrent layers, after the last part
    shared: int  # tokens that a stored text has in common, also those past the last state

    @property
    def length(self) -> int:
        return sum(part.length for part in self.parts)


@dataclass(eq=False)
class Node:
    tokens: list[Key]
    computed: Computed
    siblings: dict[Key, "Node"]  # its parent's children, among which it is
    children: dict[Key, "Node"] = field(default_factory=dict)  # by their first tokens
    state: State | None = None  # after its last token

    @property
    def nbytes(self) -> int:
        states = [each for layer in (self.state or {}).values() for each in layer]
        tensors = *self.computed.kv, self.computed.features, *states
        overhead = NODE_OVERHEAD + TOKEN_OVERHEAD * len(self.tokens)
        return overhead + sum(each.nbytes for each in tensors)


def common_length(first: list[Key], second: list[Key]) -> int:
    if first == second:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (one, other) in pairs if one != other), min(len(first), len(second)))


class PrefixCache:
    """It holds at most `max_bytes`, and drops the least recently used tokens first."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self._kind: Hashable = None
        self._roots: dict[Key, Node] = {}
        # Each node's bytes, oldest first. A parent counts as used after its children, so the oldest
        # node is a leaf.
        self._by_use: OrderedDict[Node, int] = OrderedDict()

    def use_for(self, kind: Hashable) -> None:
        """Forget everything if it was computed by another target, or has other features."""
        if kind != self._kind:
            self._kind = kind
            self._evict_to(0)

    def find(self, ids: list[Key], needs_state: bool = False) -> Prefix:
        """The longest stored start of `ids`. With `needs_state`, the longest that ends at one."""
        path, shared = self._walk(ids)
        self._touch(path)
        parts = []
        length = 0
        resumable = Prefix([], None, shared)
        for node in path:
            parts.append(node.computed.part(0, shared - length))
            length += len(node.tokens)
            if node.state is not None and length <= shared:
                resumable = Prefix(list(parts), node.state, shared)
        return resumable if needs_state else Prefix(parts, None, shared)

    def store(
        self, ids: list[Key], read: Callable[[int, int], Computed], state: State | None = None
    ) -> None:
        """Copy what is new of `ids`, which `read` gives from a start to a stop."""
        path, shared = self._walk(ids)
        if surplus := sum(len(node.tokens) for node in path) - shared:
            if shared == len(ids) and state is None:
                self._touch(path)
                return
            path[-1] = self._split(path[-1], len(path[-1].tokens) - surplus)

        for start in range(shared, len(ids), NODE_TOKENS):
            tokens = ids[start : start + NODE_TOKENS]
            siblings = path[-1].children if path else self._roots
            node = Node(tokens, read(start, start + len(tokens)).copy(), siblings)
            siblings[tokens[0]] = node
            path.append(node)
            self._weigh(node)
            self._touch(path)
            self._evict_to(self.max_bytes)
            if node not in self._by_use:  # this text alone fills the cache
                return
        if state is not None:
            self._set_state(path, state)
        self._touch(path)
        self._evict_to(self.max_bytes)

    def _walk(self, ids: list[Key]) -> tuple[list[Node], int]:
        """The nodes along `ids`, of which the last may match in part, and the tokens that match."""
        path = []
        shared = 0
        children = self._roots
        while shared < len(ids) and (node := children.get(ids[shared])):
            count = common_length(node.tokens, ids[shared : shared + len(node.tokens)])
            path.append(node)
            shared += count
            if count < len(node.tokens):
                break
            children = node.children
        return path, shared

    def _split(self, node: Node, count: int) -> Node:
        """Give a node's first tokens to a new parent, which is returned."""
        parent = Node(node.tokens[:count], node.computed.part(0, count).copy(), node.siblings)
        parent.siblings[parent.tokens[0]] = parent
        node.tokens = node.tokens[count:]
        node.computed = node.computed.part(count).copy()
        node.siblings = parent.children
        node.siblings[node.tokens[0]] = node
        self._weigh(node)
        self._weigh(parent)
        return parent

    def _set_state(self, path: list[Node], state: State) -> None:
        """A state is large. So older ones on the path stay only where other texts branch off."""
        path[-1].state = state
        self._weigh(path[-1])
        with_states = [node for node in path if node.state is not None]
        for node in with_states[:-STATES_PER_BRANCH]:
            if len(node.children) == 1:
                node.state = None
                self._weigh(node)

    def _weigh(self, node: Node) -> None:
        nbytes = node.nbytes
        self.nbytes += nbytes - self._by_use.get(node, 0)
        self._by_use[node] = nbytes

    def _touch(self, path: list[Node]) -> None:
        for node in reversed(path):
            self._by_use.move_to_end(node)

    def _evict_to(self, limit: int) -> None:
        while self.nbytes > limit:
            node, nbytes = self._by_use.popitem(last=False)
            del node.siblings[node.tokens[0]]
            self.nbytes -= nbytes
