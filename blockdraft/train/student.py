"""A draft as it is trained: with aids that fold into standard weights when it is saved."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from blockdraft import ranks
from blockdraft.data.batches import Batch
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.draft.config import DraftConfig
from blockdraft.draft.heads import BlockConvolution
from blockdraft.draft.network import Draft
from blockdraft.eval.replay import block_states, kept_guesses
from blockdraft.inference.rules import leading
from blockdraft.quant.linear import QuantizedLinear
from blockdraft.quant.storage import as_stored
from blockdraft.target.adapter import Target, shape_logits
from blockdraft.train.codebook import FactoredCodebook, spread_evenly, whiten
from blockdraft.train.loss import TEACHER_TEMPERATURE, distillation_loss, slot_weights

CALIBRATION_SAMPLES = 8
COUNTED_SAMPLES = 20_000
FIRST_LOGIT_SCALE = 0.3  # a tied head answers the mask's embedding with very large logits
INHERITED = ("codebooks", "covered", "sizes")


def token_counts(samples: Sequence[Sample], vocabulary: int) -> Tensor:
    """In answers."""
    counts = torch.zeros(vocabulary, dtype=torch.long)
    for index in range(0, len(samples), -(-len(samples) // COUNTED_SAMPLES)):
        sample = samples[index]
        counts.index_add_(0, sample.ids, (torch.arange(len(sample.ids)) >= sample.start).long())
    return counts


def inverse_rms(samples: Sequence[Sample], features: Features) -> Tensor:
    """Of each channel of the features."""
    squares = []
    for index in range(0, len(samples), -(-len(samples) // CALIBRATION_SAMPLES)):
        sample = samples[index]
        with features.target.in_step():
            seen = features.get([(sample, torch.tensor([len(sample.ids) - 2]))])[0].features
        # The first position is an attention sink, with values far beyond all others'.
        squares.append(seen[min(1, len(seen) - 1) :].float().square().mean(dim=0))
    mean = torch.stack(squares).mean(dim=0)
    return (mean + 1e-4 * mean.median() + 1e-12).rsqrt()


class Student(nn.Module):
    feature_scale: Tensor  # features have outlier channels, so each is divided by its RMS
    shortlist: Tensor  # the commonest tokens, which alone the loss covers
    centre: Tensor  # of the embedding, for the codebooks
    whitening: Tensor
    # Only when it adapts a draft:
    codebooks: Tensor | None  # [2, vocabulary, rank]
    covered: Tensor | None  # [vocabulary]: the tokens that the draft had learned
    sizes: Tensor | None  # each parameter's RMS at the start

    def __init__(
        self, config: DraftConfig, target: Target, loss_vocabulary: int, in_bf16: bool
    ) -> None:
        super().__init__()
        self.draft, self.target = Draft(config), target
        self.in_bf16 = in_bf16  # its matmuls; weights stay in fp32
        self.register_buffer("feature_scale", torch.ones(self.draft.fc.in_features))
        self.register_buffer("shortlist", torch.arange(min(loss_vocabulary, config.vocab_size)))
        for name in INHERITED:
            self.register_buffer(name, None)
        self.factored: list[FactoredCodebook] = []
        if (selector := self.draft.candidate_selector) is not None:
            table, rank = target.embedding, selector.hidden_projection.out_features
            centre, whitening = (each.to(target.device) for each in spread_evenly(table))
            self.register_buffer("centre", centre)
            self.register_buffer("whitening", whitening)
            self.factored = [FactoredCodebook(table, centre, whitening, rank) for _ in range(2)]
            selector.predecessor_codebook, selector.successor_codebook = self.factored
        for name, weight in self.draft.named_parameters():
            if any(part in name for part in ("o_proj", "down_proj", "successor_codebook")):
                nn.init.zeros_(weight)
        nn.init.constant_(self.draft.norm.weight, FIRST_LOGIT_SCALE)
        self.to(target.device)

    @torch.no_grad()
    def calibrate(
        self, samples: Sequence[Sample], features: Features, start: Draft | None = None
    ) -> None:
        """Fit the aids to the data and set the first weights, once, before the first step."""
        counts = token_counts(samples, self.draft.config.vocab_size)
        ranks.broadcast(self.feature_scale.copy_(inverse_rms(samples, features)))
        if self.factored:
            found = whiten(self.target.embedding, counts)
            for buffer, value in zip((self.centre, self.whitening), found, strict=True):
                ranks.broadcast(buffer.copy_(value))
        if start is None:
            for module in self.modules():
                if isinstance(module, BlockConvolution):  # the first guess sees the anchor at once
                    module.base_kernel[0, 1] = 1
        else:
            counts = 2 * counts + self._take_over(start)
        commonest = counts.argsort(descending=True, stable=True)[: len(self.shortlist)]
        self.shortlist.copy_(commonest.sort().values)

    def _take_over(self, start: Draft) -> Tensor:
        """Compute what `start` does. Returns which tokens it has learned."""
        theirs = {name: weight.float() for name, weight in start.named_parameters()}
        theirs["fc.weight"] = theirs["fc.weight"] / self.feature_scale.cpu()
        for name, weight in self.draft.named_parameters():
            if name in theirs:  # what DFlash2 adds to DFlash starts by doing nothing
                weight.copy_(theirs[name])
        covered = torch.zeros(self.draft.config.vocab_size, dtype=torch.bool)
        covered[start.shortlist or slice(None)] = True
        inherited = {"covered": covered}
        if start.candidate_selector is not None:
            nn.init.zeros_(self.factored[0].projection.weight)
            inherited["codebooks"] = torch.stack([w for n, w in theirs.items() if "codebook" in n])
        inherited["sizes"] = torch.stack([w.square().mean().sqrt() for w in self.parameters()])
        self._inherit(inherited)
        return covered

    def _inherit(self, tensors: dict[str, Tensor]) -> None:
        for name in INHERITED:
            if name in tensors:
                setattr(self, name, tensors[name].to(self.target.device))
        if self.codebooks is not None:
            self.factored[0].base, self.factored[1].base = self.codebooks

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """From a checkpoint. One that stores no whitening was trained with none."""
        self._inherit(tensors)
        plain = {"centre": self.centre, "whitening": self.whitening} if self.factored else {}
        self.load_state_dict(plain | tensors)

    def states(self, batch: Batch) -> Tensor:
        """[batch, anchors, slots, hidden]"""
        return block_states(self.draft, self.target, batch, batch.features * self.feature_scale)

    def forward(self, batch: Batch, validate: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """The weighted sum of losses, and the guesses that each block would keep, [batch, anchors].

        With `validate`, only the latter, and from the whole vocabulary as in decoding.
        """
        with torch.autocast(self.target.device.type, torch.bfloat16, enabled=self.in_bf16):
            if validate:
                return kept_guesses(self.draft, self.target, batch, self.states(batch))
            loss, guesses = self._loss(batch)
        right = torch.zeros_like(batch.trained)
        right[batch.trained] = guesses == batch.top_ids[batch.trained][:, 0]
        return loss, leading(right)

    @cached_property
    def _shortlisted(self) -> tuple[Tensor, Tensor]:
        """The shortlist's rows of the head and of the codebook's input, which never change."""
        dtype = torch.bfloat16 if self.in_bf16 else torch.float32
        head = self.target.head_weight[self.shortlist].to(dtype)
        inputs = self.factored[1].inputs(self.shortlist) if self.factored else head[:, :0]
        return head, inputs.to(dtype)

    def _loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        config, selector, trained = self.draft.config, self.draft.candidate_selector, batch.trained
        hidden = self.states(batch)[trained]
        weights = slot_weights(config.block_size).to(hidden.device).expand(trained.shape)[trained]
        top_ids = batch.top_ids[trained]
        labels = torch.searchsorted(self.shortlist, top_ids).clamp(max=len(self.shortlist) - 1)
        mass = (batch.top_logits[trained] / TEACHER_TEMPERATURE).softmax(dim=-1)
        mass = mass * (self.shortlist[labels] == top_ids) * weights[:, None]
        head, codebook_inputs = self._shortlisted
        queries, successors = hidden[:, :0], head[:, :0]
        if selector is not None:
            queries = selector.query(hidden, batch.previous[trained])
            successors = selector.successor_codebook(self.shortlist, codebook_inputs)

        def logits(states: Tensor) -> Tensor:
            return shape_logits(states @ head.T, config.output_multiplier, config.softcap)

        loss, guesses = distillation_loss(logits, hidden, queries, successors, labels, mass)
        return loss, self.shortlist[guesses]

    @torch.no_grad()
    def folded(self, weights: dict[str, Tensor]) -> Draft:
        """The same function in standard weights, from this module's parameters, each whole."""
        tensors = {name.removeprefix("draft."): weight for name, weight in weights.items()}
        tensors["fc.weight"] = tensors["fc.weight"] * self.feature_scale.to(tensors["fc.weight"])
        for name, module in self.draft.named_modules():
            if isinstance(module, FactoredCodebook):
                weight = tensors.pop(f"{name}.projection.weight")
                tensors[f"{name}.weight"] = module.multiplied_out(weight)
            elif isinstance(module, QuantizedLinear) and module.treatment.stored_as_nvfp4:
                tensors[f"{name}.weight"] = as_stored(tensors[f"{name}.weight"])
        draft = Draft(self.draft.config)
        draft.load_state_dict(tensors)
        draft.shortlist = self.shortlist.tolist()
        if self.covered is not None:
            covered = self.covered.index_fill(0, self.shortlist, True)
            draft.shortlist = None if covered.all() else covered.nonzero()[:, 0].tolist()
        return draft
