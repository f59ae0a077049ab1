"""`blockdraft`, with little patience, and faults whose messages quote the prompt."""

import sys

from blockdraft.cli import main
from blockdraft.inference.engine import Engine
from blockdraft.serve import exchange
from blockdraft.target.chat import Chat

FATAL_TOKENS = 7  # a request with this limit fails the engine
submit = Engine.submit
encode = Chat.encode


def failing_submit(self, request):
    if request.max_new_tokens == FATAL_TOKENS:
        raise RuntimeError(request.stops.chat.text(request.prompt))
    return submit(self, request)


def failing_encode(self, text, special=False):
    if "!" in text:
        raise RuntimeError(text)
    return encode(self, text, special)


if __name__ == "__main__":
    exchange.STALL_SECONDS = 0.5
    Engine.submit = failing_submit
    Chat.encode = failing_encode
    sys.exit(main())
