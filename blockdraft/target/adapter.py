"""The adapter: the only code that knows a target's internals."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from blockdraft import ranks
from blockdraft.errors import InputError, first_line
from blockdraft.target import attention, recurrent
from blockdraft.target.cache import KVCache, Span
from blockdraft.target.compiled.decoder import CompiledDecoder, compiled
from blockdraft.target.decoders import FusedDecoder, GenericDecoder, can_fuse
from blockdraft.target.identity import Identity
from blockdraft.target.packed import packed
from blockdraft.target.shape import TargetShape, unsupported

CPU_CACHE_BYTES = 3 * 2**30
GPU_CACHE_SHARE = 0.3
PREFILL_CHUNK = {"cpu": 512, "cuda": 4096}


def shape_logits(logits: Tensor, multiplier: float, softcap: float | None) -> Tensor:
    if multiplier != 1:
        logits = logits * multiplier
    if softcap:
        logits = torch.tanh(logits / softcap) * softcap
    return logits


def stop_ids_of(model: Any) -> frozenset[int]:
    stops = model.generation_config.eos_token_id
    return frozenset([stops] if isinstance(stops, int) else stops or [])


def layers_of(model: Any, count: int, name: str) -> nn.ModuleList:
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise unsupported(name, "its layers are not in one list")


def shard(decoder: nn.Module, layers: nn.ModuleList, device: torch.device) -> None:
    mesh = init_device_mesh(device.type, (ranks.count(),))
    replicated = set(decoder.parameters()) - set(layers.parameters())
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    # Under one root the layers share streams, and with them the memory that they gather into.
    fully_shard(decoder, mesh=mesh, ignored_params=replicated)


class Target:
    """A frozen transformers model. It takes the model over: do not use the model afterwards."""

    def __init__(
        self,
        model: Any,
        name: str,
        device: torch.device | None = None,
        sharded: bool = False,
        generic: bool = False,
    ) -> None:
        """If `sharded`, each rank holds a part of every layer, and gathers it for each pass.

        `generic` keeps transformers' own layers where fused ones could take their place.
        """
        model.eval().requires_grad_(False)
        self.shape = TargetShape.of(name, model.config)
        self.identity = Identity.of(name, model)
        self.stop_ids = stop_ids_of(model)
        layers = layers_of(model, self.shape.layers, name)
        self.device = device or model.device
        self.sharded = sharded
        if sharded:
            shard(model.get_decoder(), layers, self.device)
        model.to(self.device)
        self.embedding: Tensor = model.get_input_embeddings().weight.detach()  # raw, unscaled
        self.lm_head_weight: Tensor = model.get_output_embeddings().weight.detach()
        self.dtype = self.embedding.dtype
        self.resident_bytes = torch.cuda.memory_allocated() if self.embedding.is_cuda else 0

        # transformers' own logits for a few arbitrary tokens, to test our attention and cache by.
        probe = torch.arange(3, 11, device=self.device)[None] * 37 % self.shape.vocab_size
        model.set_attn_implementation("eager")
        expected = model(probe, use_cache=False).logits
        model.set_attn_implementation(attention.NAME)
        if self.shape.is_recurrent:
            recurrent.take_over(layers)
        self.lm_head = packed(model.get_output_embeddings())
        self.is_fused = can_fuse(model.config) and not (sharded or generic)
        self.decoder: CompiledDecoder | FusedDecoder | GenericDecoder
        if self.is_fused:
            self.decoder = compiled(FusedDecoder(model.get_decoder()), self.shape.windows)
        else:
            backbone = model.get_decoder() if sharded else packed(model.get_decoder())
            self.decoder = GenericDecoder(backbone, layers)
        try:
            self.probed = self._check_rollback(probe, expected)
        except (TypeError, AttributeError, RuntimeError) as error:
            raise unsupported(name, f"it fails on our cache ({first_line(error)})") from error

    def __call__(
        self, ids: Tensor, span: Span, cache: KVCache | None, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        """[batch, width] -> final states [.., hidden] and features [.., taps * hidden]"""
        if self.sharded:
            ranks.anyone(True, self.device)  # tells the ranks in `_dummy_forwards` of this pass
        return self._run(ids, span, cache, taps)

    def prefill(
        self,
        ids: Tensor,
        row: int,
        cache: KVCache | None,
        taps: tuple[int, ...],
        starts: list[int] | None = None,
    ) -> Iterator[tuple[Span, Tensor, Tensor]]:
        """Run in chunks, so that memory grows only linearly with the length.

        Each row begins at position 0, or at its start if the cache holds what lies before that.
        """
        starts = starts or [0] * len(ids)
        size = PREFILL_CHUNK[self.device.type]
        if cache is None and ids.shape[1] > size:
            cache = KVCache(*ids.shape)
        for index, chunk in enumerate(ids.split(size, dim=1)):
            chunk_starts = [start + index * size for start in starts]
            span = Span.at(row, chunk_starts, chunk.shape[1], self.device)
            hidden, features = self(chunk, span, cache, taps)
            if cache is not None:
                cache.keep(span)
            yield span, hidden, features

    @contextmanager
    def with_dummy_forwards(self) -> Iterator[None]:
        """Let ranks make unequal numbers of passes. A sharded pass needs every rank."""
        try:
            yield
        except (InputError, OSError):
            self._dummy_forwards()
            raise
        self._dummy_forwards()

    def _dummy_forwards(self) -> None:
        """Run one token for each pass that another rank still makes, to join its all-gathers."""
        while self.sharded and ranks.anyone(False, self.device):
            span = Span.at(0, [0], 1, self.device)
            self._run(span.positions, span, None, ())

    def _run(
        self, ids: Tensor, span: Span, cache: KVCache | None, taps: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        # A block may overhang the context. What lies past it is never accepted.
        positions = span.positions.clamp(max=self.shape.context_limit - 1)
        shared = attention.Pass(span, cache, self.shape.windows)
        hidden, tapped = self.decoder(ids, positions, shared, taps)
        tapped[self.shape.layers - 1] = hidden  # transformers gives the last layer's state normed
        if not taps:
            return hidden, hidden[..., :0]
        return hidden, torch.cat([tapped[tap] for tap in taps], dim=-1)

    def new_cache(self, rows: int, capacity: int) -> KVCache:
        return self.probed.alike(rows, capacity)

    def logits(self, hidden: Tensor) -> Tensor:
        return shape_logits(self.lm_head(hidden), self.shape.output_multiplier, self.shape.softcap)

    def rows_that_fit(self, capacity: int) -> int:
        """How many sequences of `capacity` tokens a cache may hold at once."""
        budget = CPU_CACHE_BYTES
        if self.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.device).total_memory
            budget = int(min(GPU_CACHE_SHARE * memory, (memory - self.resident_bytes) / 2))
        # A pass holds a recurrent state before and after it.
        row_bytes = capacity * self.probed.bytes_per_token() + 2 * self.probed.state_bytes()
        return max(1, budget // row_bytes)

    def _check_rollback(self, probe: Tensor, expected: Tensor) -> KVCache:
        """Prove on this very model that a rollback is exact. Returns the cache that it filled."""
        half = probe.shape[1] // 2
        cache = KVCache(1, 2 * half)
        first = Span.at(0, [0], half, self.device)
        rest = Span.at(0, [half], half, self.device)
        self(probe[:, :half], first, cache)
        cache.keep(first)
        # Wrong tokens for the second half, of which none is kept, and then the right ones.
        self(probe[:, :half], rest, cache)
        cache.keep(rest, probe.new_zeros(1))
        hidden, _ = self(probe[:, half:], rest, cache)
        logits = self.logits(hidden).float()
        cache.keep(rest)
        error = (logits - expected[:, half:]).norm() / logits.norm()
        tolerance = 0.2 if self.dtype == torch.bfloat16 else 1e-3
        caches_every_layer = len(cache.layers) + len(cache.states) == self.shape.layers
        if not (caches_every_layer and error < tolerance):
            raise unsupported(self.identity.name, "its logits change after a rollback")
        return cache
