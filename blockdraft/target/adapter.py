"""The adapter: the only code that knows a target's internals."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from blockdraft import ranks
from blockdraft.console import note
from blockdraft.devices import without_cudnn_attention
from blockdraft.errors import InputError, first_line
from blockdraft.target import attention, flash, recurrent
from blockdraft.target.cache import FlatCache, KVCache, Span
from blockdraft.target.compiled.decoder import CompiledDecoder, compiled
from blockdraft.target.decoders import FusedDecoder, GenericDecoder, can_fuse
from blockdraft.target.identity import Identity
from blockdraft.target.packed import packed
from blockdraft.target.packing import TILE, Piece, in_chunks, pack
from blockdraft.target.shape import TargetShape, experts_per_token, unsupported
from blockdraft.target.text_model import decoder_of

CPU_CACHE_BYTES = 3 * 2**30
PREFILL_CHUNK = {"cpu": 512, "cuda": 4096}
PROBED_KEYS = 1024  # a bound from which flash attention splits keys
PROBED_TOKENS = 8
# In bf16, rounding may send a token to another expert. A fault of the cache spoils every probe.
MIXTURE_PROBES = 3
GATHERED_COPIES = 3  # of a sharded layer: FSDP's buffers for it and the one before, and its weights


def device_kind(device: torch.device) -> str:
    """The key of a constant that differs by device. Meta tensors stand in for a GPU's."""
    return "cpu" if device.type == "cpu" else "cuda"


def shape_logits(logits: Tensor, multiplier: float, softcap: float | None) -> Tensor:
    if multiplier != 1:
        logits = logits * multiplier
    if softcap:
        logits = torch.tanh(logits / softcap) * softcap
    return logits


def as_token_ids(stated: int | list[int] | None) -> frozenset[int]:
    """A config gives its end tokens as one, as a list or not at all."""
    return frozenset([stated] if isinstance(stated, int) else stated or [])


def layers_of(decoder: nn.Module, count: int, name: str) -> nn.ModuleList:
    for module in decoder.modules():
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
        flat: bool | None = None,
    ) -> None:
        """If `sharded`, each rank holds a part of every layer, and gathers it for each pass.

        `generic` keeps transformers' own layers where fused ones could take their place.
        `flat` asks for flash attention over a flat cache, if the model's attention suits it. The
        default is to ask where the device has the kernel.
        """
        model.eval().requires_grad_(False)
        self.shape = TargetShape.of(name, model.config)
        self.identity = Identity.of(name, model)
        # A model alone knows only these. `load_target` adds those of its folder's other files.
        self.stop_ids = as_token_ids(model.generation_config.eos_token_id)
        decoder = decoder_of(model)
        layers = layers_of(decoder, self.shape.layers, name)
        self.device = device or model.device
        self.sharded = sharded
        self.gathered_bytes = 0  # that a pass takes for weights, and frees again
        if sharded:
            sizes = (sum(weight.nbytes for weight in layer.parameters()) for layer in layers)
            self.gathered_bytes = GATHERED_COPIES * max(sizes)
            shard(decoder, layers, self.device)
        model.to(self.device)
        self.embedding: Tensor = model.get_input_embeddings().weight.detach()  # raw, unscaled
        self.lm_head_weight: Tensor = model.get_output_embeddings().weight.detach()
        self.dtype = self.embedding.dtype
        self.memory_limit: float | None = None  # in bytes, for this process on a GPU

        # transformers' own logits for a few arbitrary tokens, to test our attention and cache by.
        probes = self._probes(model.config)
        decoder.set_attn_implementation("eager")
        # A target on the meta device has sizes alone, and nothing to test.
        expected = [
            None if each.is_meta else model(each, use_cache=False).logits for each in probes
        ]
        decoder.set_attn_implementation(attention.NAME)
        attention.take_over_temperatures(layers)
        if self.shape.is_recurrent:
            recurrent.take_over(layers)
        self.lm_head_bias: Tensor | None = getattr(model.get_output_embeddings(), "bias", None)
        self.lm_head = packed(model.get_output_embeddings())
        self.is_fused = can_fuse(model.config) and not (sharded or generic)
        self.uses_graphs = self.is_fused and self.device.type == "cuda"
        if flat is None:
            is_allowed = os.environ.get("BLOCKDRAFT_FLASH") != "0"
            flat = is_allowed and flash.has_kernel(self.device, self.dtype)
        self.decoder: CompiledDecoder | FusedDecoder | GenericDecoder
        if self.is_fused:
            fused = FusedDecoder(decoder)
            self.decoder = fused if flat else compiled(fused, self.shape.windows)
        else:
            self.decoder = GenericDecoder(decoder if sharded else packed(decoder), layers)
        try:
            caches = [self._rolled_back(*each) for each in zip(probes, expected, strict=True)]
        except (TypeError, AttributeError, RuntimeError) as error:
            raise unsupported(name, f"it fails on our cache ({first_line(error)})") from error
        results = zip(caches, probes, expected, strict=True)
        agreeing = [(cache, probe, logits) for cache, probe, logits in results if cache is not None]
        if not agreeing:
            raise unsupported(name, "its logits change after a rollback")
        self.probed, probe, logits = agreeing[0]
        self.is_flat = flat and self._suits_flash(probe)
        if self.is_flat and logits is not None:
            self.is_flat = self._check_flash(probe, logits)

    def __call__(
        self, ids: Tensor, span: Span, cache: KVCache | None, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        """[batch, width] -> final states [.., hidden] and features [.., taps * hidden]"""
        if self.sharded:
            ranks.anyone(True, self.device)  # tells the ranks in `_dummy_forwards` of this pass
        return self._run(ids, self._new_pass(span, cache), taps)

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
        size = PREFILL_CHUNK[device_kind(self.device)]
        if cache is None and self.is_flat and len(ids) == 1:
            flat_cache = self.new_flat_cache(TILE + ids.shape[1])
            yield from self.prefill_packed([Piece(ids[0].cpu(), 0, TILE)], flat_cache, taps)
            return
        if cache is None and ids.shape[1] > size:
            cache = KVCache(*ids.shape)
        for index, chunk in enumerate(ids.split(size, dim=1)):
            chunk_starts = [start + index * size for start in starts]
            span = Span.at(row, chunk_starts, chunk.shape[1], self.device)
            hidden, features = self(chunk, span, cache, taps)
            if cache is not None:
                cache.keep(span)
            yield span, hidden, features

    def prefill_packed(
        self, pieces: Sequence[Piece], cache: KVCache, taps: tuple[int, ...]
    ) -> Iterator[tuple[Span, Tensor, Tensor]]:
        """Run the pieces as one row, in chunks. The flat cache's first `TILE` slots take padding,
        which is left out of the results."""
        for chunk in in_chunks(pieces, PREFILL_CHUNK[device_kind(self.device)]):
            ids, span = pack(chunk, 0, self.device)
            hidden, features = self(ids, span, cache, taps)
            count = sum(len(piece.ids) for piece in chunk)
            unpadded = Span(span.rows, span.slots[:, :count], span.positions[:, :count], span.end)
            yield unpadded, hidden[:, :count], features[:, :count]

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
            self._run(span.positions, self._new_pass(span, None), ())

    def _new_pass(self, span: Span, cache: KVCache | None) -> attention.Pass:
        shape = self.shape
        return attention.Pass(span, cache, shape.windows, shape.chunks, shape.kv_sources)

    def _run(
        self, ids: Tensor, shared: attention.Pass, taps: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        # A block may overhang the context. What lies past it is never accepted.
        positions = shared.span.positions.clamp(max=self.shape.context_limit - 1)
        with nullcontext() if ids.is_cpu else without_cudnn_attention():
            hidden, tapped = self.decoder(ids, positions, shared, taps)
        tapped[self.shape.layers - 1] = hidden  # transformers gives the last layer's state normed
        if not taps:
            return hidden, hidden[..., :0]
        return hidden, torch.cat([tapped[tap] for tap in taps], dim=-1)

    def new_cache(self, rows: int, capacity: int) -> KVCache:
        return self.probed.alike(rows, capacity)

    def new_flat_cache(self, capacity: int) -> KVCache:
        empty = FlatCache(1, 0)
        for layer, (keys, values) in self.probed.layers.items():
            empty.add_layer(layer, keys, values)
        return empty.alike(1, capacity)

    def logits(self, hidden: Tensor) -> Tensor:
        return shape_logits(self.lm_head(hidden), self.shape.output_multiplier, self.shape.softcap)

    def free_bytes(self) -> int:
        """What a GPU has left, beside other processes and gathered layers, and within the limit."""
        if self.device.type != "cuda":
            return CPU_CACHE_BYTES
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self.device)
        if self.memory_limit is not None:
            free = min(free, int(self.memory_limit) - torch.cuda.memory_reserved(self.device))
        return free - self.gathered_bytes

    def rows_that_fit(self, capacity: int, held_bytes: int = 0) -> int:
        """How many sequences of `capacity` tokens a cache may hold, in place of one this large."""
        return max(1, self.row_cache_budget(held_bytes) // self.row_bytes(capacity))

    def row_cache_budget(self, held_bytes: int) -> int:
        budget = self.free_bytes()
        if self.device.type != "cpu":  # half, as a cache is copied when it grows
            budget = (budget + held_bytes) // 2
        return budget

    def row_bytes(self, capacity: int) -> int:
        """A pass holds a recurrent state before and after it."""
        return capacity * self.probed.bytes_per_token() + 2 * self.probed.state_bytes()

    def _probes(self, config: Any) -> Sequence[Tensor]:
        """Arbitrary token ids. [1, PROBED_TOKENS] each"""
        may_reroute = self.dtype == torch.bfloat16 and experts_per_token(config.get_text_config())
        count = MIXTURE_PROBES if may_reroute else 1
        ids = (3 + torch.arange(count * PROBED_TOKENS, device=self.device)) * 37
        return (ids[None] % self.shape.vocab_size).split(PROBED_TOKENS, dim=1)

    def _rolled_back(self, probe: Tensor, expected: Tensor | None) -> KVCache | None:
        """Test on this very model that a rollback is exact. If so, the cache that it filled."""
        half = probe.shape[1] // 2
        cache = KVCache(1, 2 * half)
        first = Span.at(0, [0], half, self.device)
        rest = Span.at(0, [half], half, self.device)
        self(probe[:, :half], first, cache)
        cache.keep(first)
        if expected is None:
            return cache
        # Wrong tokens for the second half, of which none is kept, and then the right ones.
        self(probe[:, :half], rest, cache)
        cache.keep(rest, probe.new_zeros(1))
        hidden, _ = self(probe[:, half:], rest, cache)
        logits = self.logits(hidden).float()
        cache.keep(rest)
        cached_layers = len(cache.layers) + len(cache.states) + len(self.shape.kv_sources)
        caches_every_layer = cached_layers == self.shape.layers
        return cache if caches_every_layer and self._agree(logits, expected[:, half:]) else None

    def _suits_flash(self, probe: Tensor) -> bool:
        """A config does not always say whether attention has a soft cap or sinks. A pass does."""
        span = Span.at(0, [0], probe.shape[1], self.device)
        shared = self._new_pass(span, None)
        self._run(probe, shared, ())
        return not (shared.needs_mask or self.shape.is_recurrent)

    def _check_flash(self, probe: Tensor, expected: Tensor) -> bool:
        """Prove each use of the kernel on this very model, in two rows of unequal length: a
        prefill, then a chain of three tokens, then one token."""
        ids = probe[0]
        lengths = [2, 4]
        starts = [TILE + len(ids), TILE]
        cache = self.new_flat_cache(TILE + 2 * len(ids))
        pieces = [Piece(ids[:n].cpu(), 0, start) for n, start in zip(lengths, starts, strict=True)]
        anchors, first_slots = ids.new_tensor([lengths, starts])[..., None]
        try:
            passes = self.prefill_packed(pieces, cache, ())
            found = [(span.positions, hidden) for span, hidden, _ in passes]
            for positions in (anchors + torch.arange(4, device=self.device)).split(3, dim=1):
                span = Span(slice(0, 2), first_slots + positions, positions, PROBED_KEYS)
                found.append((positions, self(ids[positions], span, cache)[0]))
        except RuntimeError as error:
            fault = first_line(error)
        else:
            if all(self._agree(self.logits(hidden), expected[0, at]) for at, hidden in found):
                return True
            fault = "its logits differ from the model's own"
        note(f"Warning: flash attention fails here ({fault}), so slower attention is used.")
        return False

    def _agree(self, logits: Tensor, expected: Tensor) -> bool:
        error = (logits.float() - expected).norm() / logits.float().norm()
        return bool(error < (0.2 if self.dtype == torch.bfloat16 else 1e-3))
