"""A target with a draft that is known to fit it, and the engines that users' settings ask for."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple

from blockdraft.config import LOW_PRECISIONS, Precision, Sampling
from blockdraft.console import note
from blockdraft.draft.config import check_shapes, other_target
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.formats.dflash import Origin
from blockdraft.formats.reading import load_draft, read_config
from blockdraft.formats.tables import drop_copies
from blockdraft.inference.corpus import Corpus
from blockdraft.inference.costs import measure_costs
from blockdraft.inference.engine import Engine
from blockdraft.inference.planner import AdaptivePlanner, FixedTreePlanner, Planner
from blockdraft.inference.prefix_cache import PrefixCache
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.tuning import Tuning
from blockdraft.inference.verification import rule_for
from blockdraft.target.adapter import Target, device_kind
from blockdraft.target.chat import Chat, Refused, read_template
from blockdraft.target.flash import takes_heads_of
from blockdraft.target.identity import Identity
from blockdraft.target.loading import load_model, load_shape, load_target, load_tokenizer, locate
from blockdraft.target.packed import packed

SERVING_CHUNK = {"cpu": 64, "cuda": 1024}  # tokens of a prompt between two decoding steps


def chat_for(
    target: str, origin: Origin | None, option: str | None, variables: dict[str, Any] | None
) -> Chat:
    """A draft of ours remembers the template and its variables, where the caller gives none."""
    template = read_template(option)
    chat = Chat(load_tokenizer(target), template, variables)
    return origin.complete(chat) if origin else chat


def for_decoding(draft: Draft, target: Target) -> Draft:
    """Move a draft to its target's device and dtype, and pack it. It can no longer be saved."""
    if target.is_flat and not takes_heads_of(draft.config.head_dim):
        raise InputError(
            f"Flash attention cannot run the draft's heads of size {draft.config.head_dim}. "
            "Set BLOCKDRAFT_FLASH=0."
        )
    packed(draft.to(target.device, target.dtype))
    return draft


def check_target_matches(draft: str, origin: Origin | None, target: Target) -> None:
    """Refuse a draft that learned from other weights than the target's, or its relatives'."""
    if origin is None or not origin.target.differs(target.identity):
        return
    name = target.identity.name
    if not origin.target.is_related(target.identity):
        raise other_target(draft, name, f"it learned the weights of {origin.target.name}")


def attached(draft: Draft, name: str, origin: Origin | None, target: Target) -> Draft:
    """The draft, ready to decode with a target that it is checked to have learned from."""
    check_target_matches(name, origin, target)
    if origin is not None and origin.target.differs(target.identity):
        note(
            f"{target.identity.name} is a variant of the draft's own target, "
            "so acceptance may be lower."
        )
    drop_copies(draft, target.embedding, target.lm_head_weight)
    return for_decoding(draft, target)


class RunCorpus(NamedTuple):
    """A corpus, with the run that it was read from."""

    run: str
    origin: Origin
    ngrams: Corpus

    def check_before_loading(self, target: str, vocab_size: int) -> None:
        """A target of the run's own name waits for `check`. Another's weights are only mapped."""
        if self.ngrams.largest_token >= vocab_size:
            raise self._other_target(target)
        if locate(target, "--target") != self.origin.target.name:
            self.check(Identity.of(target, load_model(target, "auto")))

    def check(self, target: Identity) -> None:
        """Refuse the answers of other weights than the target's, or its relatives'."""
        if self.origin.target.differs(target) and not self.origin.target.is_related(target):
            raise self._other_target(target.name)

    def _other_target(self, target: str) -> InputError:
        return InputError(
            f"{self.run} was prepared with other weights ({self.origin.target.name}) than "
            f"{target} has. Give --corpus a run of this target, or remove it."
        )


@dataclass
class Models:
    target: Target
    draft: Draft | None
    chat: Chat
    corpus: Corpus | None = None
    # For serving. `dataclasses.replace` hands it on to models with new weights or a new corpus.
    tuning: Tuning = field(default_factory=Tuning)

    @classmethod
    def load(
        cls,
        draft_name: str | None,
        target_name: str | None = None,
        precision: Precision = "auto",
        chat_template: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
        sharded: bool = False,
        generic: bool = False,
        corpus: RunCorpus | None = None,
        allow_pickle: bool = False,
    ) -> "Models":
        config, origin = None, None
        if draft_name is not None:
            config, origin = read_config(draft_name, allow_pickle=allow_pickle)
        if draft_name is None and corpus is not None:
            origin = corpus.origin  # a run names its target and its chat template, as a draft does
        target_name = target_name or (origin.target.name if origin else None)
        if target_name is None and draft_name:
            raise InputError(
                f"The draft {draft_name} does not name its target. Name the model with --target."
            )
        if target_name is None:
            raise InputError("There is no draft. Name the model with --target.")

        # What the small files can show is refused before the target's weights load.
        shape = load_shape(target_name)
        draft = None
        if draft_name is not None and config is not None:
            check_shapes(draft_name, config, target_name, shape)
            draft = load_draft(draft_name, allow_pickle=allow_pickle)
        chat = chat_for(target_name, origin, chat_template, template_kwargs)
        if corpus is not None:
            corpus.check_before_loading(target_name, shape.vocab_size)

        target = load_target(target_name, precision, sharded, generic)
        if precision in LOW_PRECISIONS:
            note(f"{precision} is a format for training, so decoding runs as under auto.")
        if draft_name is not None and draft is not None:
            draft = attached(draft, draft_name, origin, target)
        if corpus is None:
            return cls(target, draft, chat)
        corpus.check(target.identity)
        return cls(target, draft, chat, corpus.ngrams)

    def plain_engine(self, batch_size: int = 1) -> Engine:
        return Engine(self.target, max_batch_size=batch_size)

    def chain_engine(self, batch_size: int = 1) -> Engine:
        """It decodes as serving engines do: one chain, from the whole vocabulary."""
        proposer = DraftProposer(self.draft, self.target) if self.draft else None
        return Engine(self.target, proposer, max_batch_size=batch_size)

    def tree_engine(self, nodes: int | None = None, batch_size: int = 1) -> Engine:
        """With n-gram lookup and the draft's shortlist. Without `nodes` the width adapts."""
        planner: Planner = self._adaptive_planner
        if nodes is not None:
            planner = FixedTreePlanner(nodes, corpus=self.corpus)
        return Engine(self.target, self._shortlist_proposer, planner, batch_size)

    def serving_engine(
        self,
        batch_size: int,
        prefix_cache: PrefixCache | None,
        trace_taps: tuple[int, ...] = (),
        nodes: int | None = None,
    ) -> Engine:
        """Trees with lookup, and chunked prefill. Without `nodes` the width adapts, by costs that
        are measured here, so that no request waits for that."""
        planner: Planner
        if nodes is None:
            self.measure_serving_costs()
            planner = self.tuning.planner(self.corpus)
        else:
            planner = FixedTreePlanner(nodes, corpus=self.corpus)
        proposer = self._shortlist_proposer
        chunk = SERVING_CHUNK[device_kind(self.target.device)]
        return Engine(self.target, proposer, planner, batch_size, trace_taps, prefix_cache, chunk)

    def measure_serving_costs(self) -> None:
        """It takes seconds the first time, and again the first time that there is a draft."""
        self.tuning.measure(self.target, self._shortlist_proposer)

    def uses_trees(self, sampling: Sampling, nodes: int | None = None, chain: bool = False) -> bool:
        """What the user's settings ask for."""
        if chain and nodes is not None:
            raise InputError("--chain verifies no tree. Remove it, or --tree-nodes.")
        if chain or nodes is not None:
            return not chain
        if self.draft is None:
            return self.corpus is not None
        return not rule_for(sampling).draws_chain

    def engine(
        self, sampling: Sampling, nodes: int | None = None, chain: bool = False, batch_size: int = 1
    ) -> Engine:
        if self.uses_trees(sampling, nodes, chain):
            return self.tree_engine(nodes, batch_size)
        return self.chain_engine(batch_size)

    @cached_property
    def _shortlist_proposer(self) -> DraftProposer | None:
        return DraftProposer(self.draft, self.target, use_shortlist=True) if self.draft else None

    @cached_property
    def _adaptive_planner(self) -> AdaptivePlanner:
        """Engines share it, so that costs are measured once and what it learns is kept."""
        costs = partial(measure_costs, self.target, self._shortlist_proposer)
        return AdaptivePlanner(costs, corpus=self.corpus)

    def max_length(self, asked: int | None) -> int:
        limit = self.target.shape.context_limit
        return min(limit, asked or limit)

    def encode(self, prompt: Any) -> list[int]:
        """A user message, a list of chat messages or a list of token ids, as checked ids."""
        vocabulary = self.target.shape.vocab_size
        limit = self.target.shape.context_limit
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
