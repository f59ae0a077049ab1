"""The fused decoder's layers, each run by one call of a kernel."""

from collections.abc import Iterator, Sequence
from ctypes import CDLL

import torch
from torch import Tensor

from blockdraft.target.attention import Pass
from blockdraft.target.compiled import library as native
from blockdraft.target.compiled.library import address
from blockdraft.target.compiled.linear import CompiledLinear
from blockdraft.target.decoders import FusedDecoder, FusedLayer, States, normed

HEAD_SIZES = (16, 32, 64, 96, 128)
# From both of these on, a pass is mostly attention over many queries, where torch's is faster.
LONG_WIDTH = 128
LONG_CONTEXT = 512


def describe(layer: FusedLayer, window: int | None) -> native.Layer:
    """It points into the layer's own tensors."""
    return native.Layer(
        qkv=layer.qkv.matrix,
        out=layer.out.matrix,
        gate_up=layer.gate_up.matrix,
        down=layer.down.matrix,
        heads=native.Heads(layer.heads, layer.kv_heads, layer.dim, window or 0, layer.scaling),
        attention_norm=address(layer.attention_norm.weight),
        mlp_norm=address(layer.mlp_norm.weight),
        qk_norm=address(layer.qk_norm_weight),
        eps=layer.attention_norm.variance_epsilon,
    )


class CompiledDecoder:
    def __init__(self, library: CDLL, fused: FusedDecoder, windows: list[int | None]) -> None:
        self.library = library
        self.fused = fused
        self.layers = [describe(*each) for each in zip(fused.layers, windows, strict=True)]
        first = self.layers[0]
        self.widest = max(first.qkv.inputs, first.qkv.outputs, first.gate_up.outputs)

    def __call__(self, ids: Tensor, positions: Tensor, shared: Pass, taps: Sequence[int]) -> States:
        backbone = self.fused.backbone
        span = shared.span
        batch, width = ids.shape
        if width >= LONG_WIDTH and span.end >= LONG_CONTEXT:
            return self.fused(ids, positions, shared, taps)

        states = backbone.embed_tokens(ids)
        cos, sin = (each.contiguous() for each in self.fused.rotation(states, positions))
        inputs, outputs = states.new_empty(2, batch * width * self.widest)
        layout = native.Span(
            address(span.slots), address(span.positions), address(span.ancestors), batch, width
        )
        whole = native.Pass(layout, *map(address, (cos, sin, states, inputs, outputs)))

        threads = torch.get_num_threads()
        tapped = {}
        for index, cache in enumerate(self._caches(shared, states)):
            self.library.layer(self.layers[index], whole, cache, threads)
            if index in taps:
                tapped[index] = states.clone()
        return normed(states, backbone.norm), tapped

    def _caches(self, shared: Pass, states: Tensor) -> Iterator[native.Cache]:
        """Each layer's keys and values, from the pass's first row on."""
        span = shared.span
        cache = shared.cache
        heads = self.layers[0].heads
        if cache is None:  # nothing is kept, so all layers can use the same memory
            keys, values = states.new_empty(2, len(states), heads.kv_count, span.end, heads.dim)
            for _ in self.layers:
                yield native.Cache(address(keys), address(values), span.end)
            return

        if span.rows.stop > cache.rows or span.end > cache.capacity:
            raise IndexError("The pass does not fit into the KV cache.")
        offset = span.rows.start * heads.kv_count * cache.capacity * heads.dim * states.itemsize
        for index in range(len(self.layers)):
            if index not in cache.layers:
                example = states.new_empty(0, heads.kv_count, 0, heads.dim)
                cache.add_layer(index, example, example)
            keys, values = cache.layers[index]
            yield native.Cache(address(keys) + offset, address(values) + offset, cache.capacity)


def compiled(fused: FusedDecoder, windows: list[int | None]) -> CompiledDecoder | FusedDecoder:
    """It stays as it is, unless its weights were packed for the kernels and its heads suit them."""
    first = fused.layers[0]
    if isinstance(first.qkv, CompiledLinear) and first.dim in HEAD_SIZES:
        return CompiledDecoder(first.qkv.library, fused, windows)
    return fused
