"""Move into a draft's weights the two scales that not every engine reads."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from blockdraft.draft.heads import Markov, Selector
from blockdraft.draft.network import Draft
from blockdraft.draft.roles import Role


def head_columns(draft: Draft) -> Iterator[Tensor]:
    """The columns of the heads' weights that multiply the draft's final states."""
    hidden = draft.config.hidden_size
    head = draft.head
    if isinstance(head, Selector):
        yield head.hidden_projection.weight
    if isinstance(head, Markov) and head.gate_proj is not None:
        yield head.gate_proj.weight[:, :hidden]
    if isinstance(head, Markov) and head.joint_proj is not None:
        yield head.joint_proj.weight[:, -hidden:]
    if draft.confidence_head is not None:
        yield draft.confidence_head.proj.weight[:, :hidden]


def fold_scales(draft: Draft, embedding_scale: float) -> None:
    """`embedding_scale` is the one that the engine applies by itself.

    Every reader of the residual stream is a norm, so the stream may be scaled as a whole.
    """
    config = draft.config
    for weight in draft.parameters_with(Role.OUTPUT_PROJECTION).values():
        weight.mul_(embedding_scale / config.input_embedding_scale)
    draft.norm.weight.mul_(config.output_multiplier)
    for columns in head_columns(draft):
        columns.div_(config.output_multiplier)
    draft.config = replace(config, input_embedding_scale=1.0, output_multiplier=1.0)
