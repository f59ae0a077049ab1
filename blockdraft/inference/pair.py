"""A target with a draft that is known to fit it."""

from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from blockdraft.config import LOW_PRECISIONS, Precision, Sampling
from blockdraft.console import note
from blockdraft.errors import InputError
from blockdraft.formats.dflash import load_draft, read_config
from blockdraft.inference.loop import Decoder
from blockdraft.inference.planner import Planner
from blockdraft.inference.proposer import Shortlist
from blockdraft.inference.rules import rule_for
from blockdraft.model.chat import Chat, Refused, read_template
from blockdraft.model.draft import Draft
from blockdraft.model.draft_config import DraftConfig
from blockdraft.model.loading import load_shape, load_target, load_tokenizer
from blockdraft.model.packed import packed
from blockdraft.model.shape import TargetShape
from blockdraft.model.target import Target


def other_target(draft: str, target: str, reason: str) -> InputError:
    return InputError(
        f"The draft {draft} was made for another target than {target}: {reason}. "
        "Name its own with --target, or train a draft for this one."
    )


def check_shapes(draft: str, config: DraftConfig, target: str, shape: TargetShape) -> None:
    for what, needed, found in (
        ("hidden size", config.hidden_size, shape.hidden_size),
        ("vocabulary size", config.vocab_size, shape.vocab_size),
        ("layer count", config.num_target_layers, shape.layers),
    ):
        if needed != found:
            raise other_target(draft, target, f"it needs {what} {needed}, not {found}")


def for_decoding(draft: Draft, target: Target) -> Draft:
    """Move a draft to its target's device and dtype, and pack it. It can no longer be saved."""
    packed(draft.to(target.device, target.dtype))
    return draft


def tuned(decoder: Decoder, nodes: int | None = None, earlier: Planner | None = None) -> Decoder:
    """The same decoder with trees and copying, and the measurements of an `earlier` planner."""
    # Under rejection the tokens depend on the tree, which must then not depend on the clock.
    if decoder.draft is None or (decoder.rule.draws_chain and nodes is None):
        return decoder
    if earlier is None:
        return replace(decoder, planner=Planner(Shortlist.of(decoder.draft, decoder.target), nodes))
    return replace(decoder, planner=Planner(earlier.shortlist, nodes, costs=earlier.costs))


@dataclass(frozen=True)
class Pair:
    target: Target
    draft: Draft | None
    chat: Chat
    decoders: dict[Any, Decoder] = field(default_factory=dict)  # the latest, with what they learned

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
        """What the caller leaves open, a draft of ours remembers."""
        template = read_template(chat_template)
        config, origin = (None, None) if draft is None else read_config(draft)
        if origin is not None:
            target = target or origin.target.name
            template = template or origin.chat_template
            template_kwargs = origin.template_kwargs if template_kwargs is None else template_kwargs
        if target is None:
            reason = f"The draft {draft} does not name its target" if draft else "There is no draft"
            raise InputError(f"{reason}. Name the model with --target.")
        shape, network = load_shape(target), None
        if draft is not None and config is not None:
            check_shapes(draft, config, target, shape)
            network = load_draft(draft)
        chat = Chat(load_tokenizer(target), template, template_kwargs)
        model = load_target(target, precision, sharded, generic)
        if precision in LOW_PRECISIONS:
            note(f"{precision} is a format for training, so decoding runs as under auto.")
        if draft and origin and origin.target.digest != model.identity.digest:
            if not origin.target.is_related(model.identity):
                raise other_target(draft, target, f"it learned the weights of {origin.target.name}")
            note(f"{target} is a variant of the draft's own target, so acceptance may be lower.")
        return cls(model, network and for_decoding(network, model), chat)

    def decoder(self, sampling: Sampling, nodes: int | None = None, chain: bool = False) -> Decoder:
        if chain and nodes is not None:
            raise InputError("--chain verifies no tree. Remove it, or --tree-nodes.")
        key = replace(sampling, seed=None), nodes, chain
        if key not in self.decoders:
            earlier = next((each.planner for each in self.decoders.values() if each.planner), None)
            self.decoders.clear()
            plain = Decoder(self.target, rule_for(sampling), self.draft)
            self.decoders[key] = plain if chain else tuned(plain, nodes, earlier)
        return self.decoders[key]

    def encode(self, prompt: Any) -> list[int]:
        """A user message, a list of chat messages or a list of token ids, as checked ids."""
        vocabulary, limit = self.target.shape.vocab_size, self.target.shape.context_limit
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(prompt, list | tuple) or not prompt:
            raise Refused("it must be text, a list of messages or a list of token ids")
        if all(isinstance(item, dict) and "role" in item for item in prompt):
            ids = self.chat.prompt_ids(list(prompt))
        elif all(isinstance(item, Integral) and 0 <= int(item) < vocabulary for item in prompt):
            ids = [int(item) for item in prompt]
        else:
            raise Refused(f"give messages that each have a role, or token ids below {vocabulary}")
        if len(ids) >= limit:
            raise Refused(f"shorten its {len(ids)} tokens to under {limit}, the context limit")
        return ids
