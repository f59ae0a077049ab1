"""A draft as it is trained: with aids that fold into standard weights when it is saved."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from blockdraft import ranks
from blockdraft.data.batches import Batch
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.eval.replay import block_states, kept_guesses
from blockdraft.inference.rules import leading
from blockdraft.model.draft import Draft
from blockdraft.model.draft_config import DraftConfig
from blockdraft.model.target import Target, shape_logits
from blockdraft.quant.linear import QuantizedLinear
from blockdraft.quant.storage import as_stored
from blockdraft.train.loss import TEACHER_TEMPERATURE, distillation_loss, slot_weights

CALIBRATION_SAMPLES = 8
COUNTED_SAMPLES = 20_000
FIRST_LOGIT_SCALE = 0.3  # a tied head answers the mask's embedding with very large logits


class FactoredCodebook(nn.Module):
    """A learned map of the target's centred embedding, so that rare tokens get sensible rows."""

    def __init__(self, table: Tensor, rank: int) -> None:
        super().__init__()
        self.table = table
        self.centre = table.mean(dim=0, dtype=torch.float32)
        # The score is a product of three projections, so AdamW needs inputs far below unit scale.
        self.spread = float(table.std(dim=0).float().norm()) / 3
        self.projection = nn.Linear(table.shape[1], rank, bias=False)

    def inputs(self, ids: Tensor) -> Tensor:
        return (self.table[ids] - self.centre) / self.spread

    def forward(self, ids: Tensor) -> Tensor:
        return self.projection(self.inputs(ids))

    def multiplied_out(self, weight: Tensor) -> Tensor:
        """Every token's row, under this weight for the projection."""
        every_token = torch.arange(len(self.table), device=self.table.device)
        weight = weight.to(self.table.device)
        return torch.cat([self.inputs(ids) @ weight.T for ids in every_token.split(8192)])


class Student(nn.Module):
    feature_scale: Tensor  # features have outlier channels, so each is divided by its RMS
    shortlist: Tensor  # the commonest tokens, which alone the loss covers

    def __init__(
        self, config: DraftConfig, target: Target, loss_vocabulary: int, in_bf16: bool
    ) -> None:
        super().__init__()
        self.draft, self.target = Draft(config), target
        self.in_bf16 = in_bf16  # its matmuls; weights stay in fp32
        self.register_buffer("feature_scale", torch.ones(self.draft.fc.in_features))
        self.register_buffer("shortlist", torch.arange(min(loss_vocabulary, config.vocab_size)))
        if (selector := self.draft.candidate_selector) is not None:
            rank = selector.hidden_projection.out_features
            selector.predecessor_codebook = FactoredCodebook(target.embedding, rank)
            selector.successor_codebook = FactoredCodebook(target.embedding, rank)
        for name, weight in self.draft.named_parameters():
            if any(part in name for part in ("o_proj", "down_proj", "successor_codebook")):
                nn.init.zeros_(weight)
        nn.init.constant_(self.draft.norm.weight, FIRST_LOGIT_SCALE)
        self.to(target.device)

    @torch.no_grad()
    def calibrate(self, samples: Sequence[Sample], features: Features) -> None:
        """Measure the features' scale and the commonest tokens, once, before the first step."""
        counts = torch.zeros(self.draft.config.vocab_size, dtype=torch.long)
        for index in range(0, len(samples), -(-len(samples) // COUNTED_SAMPLES)):
            sample = samples[index]
            counts.index_add_(0, sample.ids, (torch.arange(len(sample.ids)) >= sample.start).long())
        commonest = counts.argsort(descending=True, stable=True)[: len(self.shortlist)]
        self.shortlist.copy_(commonest.sort().values)
        squares = []
        for index in range(min(CALIBRATION_SAMPLES, len(samples))):
            sample = samples[index]
            with self.target.in_step():
                seen = features.get([(sample, torch.tensor([len(sample.ids) - 2]))])[0].features
            # The first position is an attention sink, with values far beyond all others'.
            squares.append(seen[min(1, len(seen) - 1) :].float().square().mean(dim=0))
        mean = torch.stack(squares).mean(dim=0)
        self.feature_scale.copy_((mean + 1e-4 * mean.median() + 1e-12).rsqrt())
        ranks.broadcast(self.feature_scale)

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
        codebook = next((m for m in self.modules() if isinstance(m, FactoredCodebook)), None)
        return head, head[:, :0] if codebook is None else codebook.inputs(self.shortlist).to(dtype)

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
            successors = selector.successor_codebook.get_submodule("projection")(codebook_inputs)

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
        return draft
