"""A target with a draft that is known to fit it."""

from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from blockdraft.config import LOW_PRECISIONS, Precision, Sampling
from blockdraft.console import note
from blockdraft.draft.config import check_shapes, other_target
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.formats.dflash import Origin
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.inference.loop import Decoder
from blockdraft.inference.planner import Planner
from blockdraft.inference.proposer import Shortlist
from blockdraft.inference.rules import rule_for
from blockdraft.target.adapter import Target
from blockdraft.target.chat import Chat, Refused, read_template
from blockdraft.target.loading import load_shape, load_target, load_tokenizer
from blockdraft.target.packed import packed


def chat_for(
    target: str, origin: Origin | None, option: str | None, variables: dict[str, Any] | None
) -> Chat:
    """What the caller leaves open, a draft of ours remembers."""
    template = read_template(option)
    if origin is not None:
        template = template or origin.chat_template
        variables = origin.template_kwargs if variables is None else variables
    return Chat(load_tokenizer(target), template, variables)


def for_decoding(draft: Draft, target: Target) -> Draft:
    """Move a draft to its target's device and dtype, and pack it. It can no longer be saved."""
    packed(draft.to(target.device, target.dtype))
    return draft


def tuned(
    decoder: Decoder, nodes: int | None = None, planners: dict[Any, Planner] | None = None
) -> Decoder:
    """The same decoder with trees and copying. `planners` keeps what they measure and learn."""
    # Under rejection the tokens depend on the tree, which must then not depend on the clock.
    if nodes is None and (decoder.draft is None or decoder.rule.draws_chain):
        return decoder
    planners, sampling = {} if planners is None else planners, decoder.rule.sampling
    work = sampling.temperature > 0, sampling.top_p < 1, sampling.repetition_penalty != 1, nodes
    if work not in planners:
        shortlist = next((each.shortlist for each in planners.values()), None)
        if decoder.draft and not planners:
            shortlist = Shortlist.of(decoder.draft, decoder.target)
        planners[work] = Planner(shortlist, nodes)
    return replace(decoder, planner=planners[work])


@dataclass(frozen=True)
class Pair:
    target: Target
    draft: Draft | None
    chat: Chat
    planners: dict[Any, Planner] = field(default_factory=dict)
    latest: dict[Any, Decoder] = field(default_factory=dict)  # only one, as it may hold a cache

    @classmethod
    def load(
        cls,
        draft: str | None,
        target: str | None,
        precision: Precision,
        chat_template: str | None,
        template_kwargs: dict[str, Any] | None,
        sharded: bool = False,
        generic: bool = False,
    ) -> "Pair":
        config, origin = (None, None) if draft is None else read_config(draft)
        target = target or (origin.target.name if origin else None)
        if target is None:
            reason = f"The draft {draft} does not name its target" if draft else "There is no draft"
            raise InputError(f"{reason}. Name the model with --target.")
        shape, network = load_shape(target), None
        if draft is not None and config is not None:
            check_shapes(draft, config, target, shape)
            network = load_draft(draft)
        chat = chat_for(target, origin, chat_template, template_kwargs)
        model = load_target(target, precision, sharded, generic)
        if precision in LOW_PRECISIONS:
            note(f"{precision} is a format for training, so decoding runs as under auto.")
        if draft and origin and origin.target.differs(model.identity):
            if not origin.target.is_related(model.identity):
                raise other_target(draft, target, f"it learned the weights of {origin.target.name}")
            note(f"{target} is a variant of the draft's own target, so acceptance may be lower.")
        return cls(model, network and for_decoding(network, model), chat)

    def decoder(self, sampling: Sampling, nodes: int | None = None, chain: bool = False) -> Decoder:
        if chain and nodes is not None:
            raise InputError("--chain verifies no tree. Remove it, or --tree-nodes.")
        key = replace(sampling, seed=None), nodes, chain
        if (decoder := self.latest.get(key)) is None:
            decoder = Decoder(self.target, rule_for(sampling), self.draft)
            decoder = decoder if chain else tuned(decoder, nodes, self.planners)
            self.latest.clear()
            self.latest[key] = decoder
        return decoder

    def encode(self, prompt: Any) -> list[int]:
        """A user message, a list of chat messages or a list of token ids, as checked ids."""
        vocabulary, limit = self.target.shape.vocab_size, self.target.shape.context_limit
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(prompt, list | tuple) or not prompt:
            raise Refused("it must be text, a list of messages or a list of token ids")
        if all(isinstance(item, dict) and "role" in item for item in prompt):
            ids = self.chat.prompt_ids(list(prompt), limit=limit)
        elif all(isinstance(item, Integral) and 0 <= int(item) < vocabulary for item in prompt):
            ids = [int(item) for item in prompt]
        else:
            raise Refused(f"give messages that each have a role, or token ids below {vocabulary}")
        if len(ids) >= limit:
            raise Refused(f"shorten its {len(ids)} tokens to under {limit}, the context limit")
        return ids
