"""Find the engine behind --server, and check its model and layers before any long work."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch
from torch import Tensor

from blockdraft import ranks
from blockdraft.config import FeatureSettings
from blockdraft.console import note, working
from blockdraft.data.capture.base import Capture, listed
from blockdraft.data.capture.sglang import SglangCapture
from blockdraft.data.capture.vllm import VllmCapture
from blockdraft.data.server import Server
from blockdraft.data.transport import is_server_url
from blockdraft.errors import InputError
from blockdraft.target.adapter import Target
from blockdraft.target.loading import load_tokenizer
from blockdraft.target.served import ServedTarget
from blockdraft.target.stored import first_layers

ENGINES: dict[str, type[Capture]] = {"vllm": VllmCapture, "sglang": SglangCapture}
PROBE = "Half of the ships sailed north in 1842, and def main(): returns what nobody had expected."
PROBE_TOKENS = 24
MOST_DISTANCE = 0.3  # relative, from our own state; a server's FP8 weights give 0.06, NVFP4 0.2


@contextmanager
def connect(settings: FeatureSettings, target: Target, layers: Iterable[int]) -> Iterator[Capture]:
    """To a server that gives these layers. All ranks call it, since each reads vLLM's files."""
    assert isinstance(target, ServedTarget)
    taps = tuple(sorted(set(layers)))
    try:
        if settings.server is None:
            raise InputError("--features server needs --server.")
        server = Server.at(settings.server)
        model, engine = ranks.on_main(partial(find_engine, server, settings.server_model))
    except InputError as error:
        raise InputError(f"{error}{start_lines(target, taps, settings.server)}") from error

    capture = ENGINES[engine](server, model, target, taps)
    probe = load_tokenizer(target.identity.name)(PROBE)["input_ids"][:PROBE_TOKENS]
    with closing(capture.server):
        with working(f"Checking {server.url}"):
            states = ranks.on_each(partial(checked_states, capture, probe))[0]
            ranks.on_main(partial(check_layers, capture, probe, states))
        yield capture


def find_engine(server: Server, asked: str | None) -> tuple[str, str]:
    model = server.model(asked, PROBE_TOKENS + 1)
    engine = server.engine(model)
    if engine not in ENGINES:
        raise InputError(f"{server.url} is neither vLLM nor SGLang. Check --server.")
    return model, engine


def start_lines(target: ServedTarget, taps: tuple[int, ...], url: str | None) -> str:
    if url is not None and not is_server_url(url):
        return ""
    name = target.identity.name
    commands = [each.command(name, taps, target.shape.layers, url) for each in ENGINES.values()]
    return " Either of these starts one:\n" + "\n".join(map(shlex.join, commands))


def checked_states(capture: Capture, probe: list[int]) -> Tensor:
    try:
        return capture.check(probe)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise capture.fault(error) from error


def check_layers(capture: Capture, probe: list[int], states: Tensor) -> None:
    """Compare the server's states with those of the target's first layers, computed here.

    Each must be nearer to its own layer than to any other, so a layer is proved only if the one
    after it was computed too.
    """
    target = capture.target
    own = first_layers(target.identity.name, probe, capture.taps[-1] + 2)
    is_whole = len(own) == target.shape.layers
    proved = [tap for tap in capture.taps if is_whole or tap + 1 < len(own)]
    for tap in proved:
        distances = relative_distances(states[:, capture.layers.index(tap)], torch.stack(own))
        nearest = int(distances.argmin())
        if not distances[nearest] < MOST_DISTANCE:
            raise capture.refusal(
                f"has other weights or layers: none of its states is that of layer {tap} of "
                f"{target.identity.name}"
            )
        if distances[nearest] < distances[tap]:
            raise capture.refusal(
                f"gives layer {nearest} where the draft reads layer {tap}, both counted from 0"
            )

    note(f"Features: layers {listed(capture.taps)} of {capture.model} on {capture.server.url}.")
    unproved = [tap for tap in capture.taps if tap not in proved]
    if unproved and not capture.states_layers:
        note(
            f"Warning: the server does not tell its layer ids, and layers {listed(unproved)} "
            "cannot be computed here to compare. They are right if it was started with:\n"
            f"{capture.start_line()}"
        )


def relative_distances(states: Tensor, by_layer: Tensor) -> Tensor:
    """[tokens, hidden], [layers, tokens, hidden] -> [layers]

    The first token is left out: as an attention sink, it hardly changes from layer to layer.
    """
    distances = (by_layer - states.float()).norm(dim=-1) / by_layer.norm(dim=-1)
    return distances[:, 1:].mean(dim=-1)
