"""A draft as it is trained, with aids that fold into standard weights when it is saved.

The aids are a scale for each channel of the features, codebooks that are maps of the embedding, and
a shortlist of common tokens over which the loss takes its softmax. With a feature loss, a linear
layer also maps each slot to the target's features there, and is dropped on save. A feature says far
more than a token does, so the draft learns more from each answer.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from blockdraft.data.batches import Batch
from blockdraft.draft.attention import Rotary
from blockdraft.draft.config import DraftConfig
from blockdraft.draft.heads import Markov
from blockdraft.draft.network import Context, Draft
from blockdraft.draft.roles import CODEBOOKS, Role
from blockdraft.eval.replay import replay
from blockdraft.quant.linear import QuantizedLinear
from blockdraft.quant.storage import as_stored
from blockdraft.target.adapter import Target
from blockdraft.train.codebook import FactoredCodebook, WhitenedEmbedding
from blockdraft.train.loss import (
    confidence_errors,
    distillation_loss,
    mean_cross_entropy,
    scored_cross_entropy,
    slot_weights,
    soft_labels,
    squared_errors,
)

FIRST_LOGIT_SCALE = 0.3  # a tied LM head answers the mask with very large logits
REGRESSION = "regression.weight"
FROZEN = "frozen."  # in a checkpoint, before the name of a tensor that is not trained


class Student(nn.Module):
    def __init__(
        self,
        config: DraftConfig,
        target: Target,
        loss_vocabulary: int,
        in_bf16: bool,
        feature_loss: float = 0.0,
        slot_decay: float = 1.0,
    ) -> None:
        """`initialization.initialize` or `restore` then fits it to a run."""
        super().__init__()
        self.draft = Draft(config)
        self.target = target
        self.in_bf16 = in_bf16  # its matmuls; weights stay in fp32
        self.feature_scale = torch.ones(self.draft.fc.in_features, device=target.device)
        listed = min(loss_vocabulary, config.lm_head_rows)
        self.shortlist = torch.arange(listed, device=target.device)  # in the target's ids
        self.shortlist_rows = self.shortlist  # of the draft's LM head, from the first loss on

        tables = self.draft.modules_with(*CODEBOOKS)
        self.embedding = WhitenedEmbedding(target.embedding) if tables else None
        self.codebooks: dict[str, FactoredCodebook] = {}
        for name, table in tables.items():
            assert self.embedding is not None
            self.codebooks[name] = FactoredCodebook(self.embedding, *table.weight.shape)
            self.draft.set_submodule(name, self.codebooks[name])

        self.slot_weights = slot_weights(config.guesses, slot_decay)  # on the host
        self.device_slot_weights = self.slot_weights.to(target.device)
        self.lm_head_weight: Tensor | None = None  # the shortlist's rows, from the first loss on
        self.feature_loss = feature_loss  # its weight
        self.future_channels = config.hidden_size if feature_loss else 0  # that a batch must hold
        self.regression: nn.Linear | None = None
        if feature_loss:
            self.regression = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

        # The layers and the head start by adding nothing.
        for weight in self.draft.parameters_with(
            Role.OUTPUT_PROJECTION, Role.KEY_CODEBOOK
        ).values():
            nn.init.zeros_(weight)
        if self.draft.confidence_head is not None:
            nn.init.zeros_(self.draft.confidence_head.proj.weight)
        nn.init.constant_(self.draft.norm.weight, FIRST_LOGIT_SCALE)

        # Only when it adapts a draft:
        self.covered: Tensor | None = None  # [vocabulary]: the tokens that the draft had learned
        self.initial_rms: dict[str, Tensor] = {}  # of each parameter
        self.to(target.device)

    def forward(self, batch: Batch, validate: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """The weighted sum of losses, and how many guesses of each block are right.

        With `validate` it returns `replay`'s result. That goes through here too, since FSDP and
        DeepSpeed gather weights only in a forward.
        """
        with torch.autocast(self.target.device.type, torch.bfloat16, enabled=self.in_bf16):
            if validate:
                scaled = batch._replace(features=batch.features * self.feature_scale)
                return replay(self.draft, self.target, scaled)
            loss, guesses = self._loss(batch)
        right = batch.trained & (guesses.view_as(batch.trained) == batch.top_ids[..., 0])
        return loss, right.cumprod(dim=-1).sum(dim=-1)

    def _loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Also each slot's guess. Untrained slots get no weight, since to drop them would make
        shapes depend on the data, and the host wait for the device."""
        draft = self.draft
        lm_head_weight = self._listed_lm_head()
        context = self.context(batch.features, batch.positions)
        table = self.target.embedding
        states = draft(table, batch.anchor_tokens, batch.anchors, context, batch.packing)
        hidden = states.flatten(0, 2)  # [slots, hidden]
        weights = (batch.trained * self.device_slot_weights).flatten()
        top = batch.top_ids.flatten(0, 2), batch.top_logits.flatten(0, 2)
        labels, probabilities = soft_labels(*top, self.shortlist)
        mass = probabilities * weights[:, None]

        if draft.head is None:
            queries = hidden[:, :0]
            keys = lm_head_weight[:, :0]
        else:
            queries = draft.head.queries(states, batch.previous).flatten(0, 2)
            keys = draft.head.keys(self.shortlist_rows)

        loss, guesses = distillation_loss(self.chunk_loss, hidden, queries, keys, labels, mass)
        # Of the other losses only the gradient is added, so that the logged one stays the same.
        if (log_odds := draft.confidence(hidden, batch.previous.flatten())) is not None:
            error = (confidence_errors(log_odds, guesses, labels, probabilities) * weights).sum()
            loss = loss + (error - error.detach())
        if self.regression is not None:
            future = batch.future.flatten(0, 2) * self.feature_scale[-self.future_channels :]
            error = (squared_errors(self.regression(hidden), future) * weights).sum()
            loss = loss + self.feature_loss * (error - error.detach())
        return loss, self.shortlist[guesses]

    # These two stand apart so that they can be compiled.

    def context(self, features: Tensor, positions: Tensor) -> Context:
        return self.draft.context(features * self.feature_scale, positions)

    def chunk_loss(
        self, hidden: Tensor, queries: Tensor, keys: Tensor, labels: Tensor, mass: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert self.lm_head_weight is not None
        logits = self.draft.scale_logits(hidden @ self.lm_head_weight.T)
        if isinstance(self.draft.head, Markov):
            return scored_cross_entropy(logits, queries, keys, labels, mass)
        return mean_cross_entropy(logits, queries, keys, labels, mass)

    def parameter_roles(self) -> dict[str, Role]:
        roles = {f"draft.{name}": role for name, role in self.draft.parameter_roles().items()}
        return roles | {REGRESSION: Role.HEAD_PROJECTION}

    def take_frozen(self, tensors: dict[str, Tensor]) -> None:
        """Take a published draft's own embedding, LM head and vocabulary, in their own dtypes."""
        draft = self.draft
        own = {name: tensors[name].to(self.target.device) for name in draft.frozen_tensors()}
        for name, tensor in own.items():
            module, _, buffer = name.rpartition(".")
            draft.get_submodule(module).register_buffer(buffer, tensor)
        for name in draft.modules_with(Role.KEY_CODEBOOK):
            codebook = self.codebooks[name]
            codebook.tokens = draft.tokens_of(
                torch.arange(len(codebook.tokens)).to(codebook.tokens)
            )

    def _listed_lm_head(self) -> Tensor:
        """The shortlist's rows. They never change, so they are gathered once."""
        if self.lm_head_weight is None:
            dtype = torch.bfloat16 if self.in_bf16 else torch.float32
            own = self.draft.lm_head
            weight = self.target.lm_head_weight if own is None else own.weight
            self.shortlist_rows = self.draft.rows_of(self.shortlist)
            self.lm_head_weight = weight[self.shortlist_rows].to(dtype)
            for name in self.draft.modules_with(Role.KEY_CODEBOOK):
                self.codebooks[name].cache(self.shortlist_rows, dtype)
        return self.lm_head_weight

    @torch.no_grad()
    def folded(self, weights: dict[str, Tensor]) -> Draft:
        """The same function in standard weights, from this module's unsharded parameters.

        It shares their memory where folding changes nothing.
        """
        tensors = {name.removeprefix("draft."): weight for name, weight in weights.items()}
        tensors.pop(REGRESSION, None)
        tensors |= self.draft.frozen_tensors()
        tensors["fc.weight"] = tensors["fc.weight"] * self.feature_scale.to(tensors["fc.weight"])
        for name, codebook in self.codebooks.items():
            projection = tensors.pop(f"{name}.projection.weight")
            tensors[f"{name}.weight"] = codebook.multiplied_out(projection)
        for name, module in self.draft.named_modules():
            if isinstance(module, QuantizedLinear) and module.config.stored_as_nvfp4:
                tensors[f"{name}.weight"] = as_stored(
                    tensors[f"{name}.weight"].to(self.target.device)
                )

        with torch.device("meta"):  # to draw a billion random weights would take many seconds
            draft = Draft(self.draft.config)
        draft.load_state_dict({name: each.detach() for name, each in tensors.items()}, assign=True)
        draft.rotary = Rotary(draft.config)
        draft.shortlist = self.shortlist.tolist()
        if self.covered is not None:
            covered = self.covered.index_fill(0, self.shortlist, True)
            draft.shortlist = None if covered.all() else covered.nonzero()[:, 0].tolist()
        return draft

    def aids(self) -> dict[str, Tensor]:
        """What a checkpoint stores beside the parameters, under its stored names."""
        tensors = {"feature_scale": self.feature_scale, "shortlist": self.shortlist}
        if self.embedding is not None:
            tensors["centre"] = self.embedding.centre
            tensors["whitening"] = self.embedding.whitening
        if bases := [each.base for each in self.codebooks.values() if each.base is not None]:
            # A reduced vocabulary gives them two lengths.
            tensors["codebooks"] = pad_sequence(bases, batch_first=True)
        tensors |= {FROZEN + name: each for name, each in self.draft.frozen_tensors().items()}
        if self.covered is not None:
            tensors["covered"] = self.covered
        if self.initial_rms:  # the format lists them in the order of the parameters
            tensors["sizes"] = torch.stack(list(self.initial_rms.values()))
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Take the parameters and `aids` of a checkpoint."""
        device = self.target.device
        names = [name for name, _ in self.named_parameters()]
        self.load_state_dict({name: tensors[name] for name in names}, strict=False)
        self.take_frozen({name.removeprefix(FROZEN): each for name, each in tensors.items()})
        self.feature_scale.copy_(tensors["feature_scale"])
        self.shortlist.copy_(tensors["shortlist"])
        if self.embedding is not None:
            self.embedding.centre.copy_(tensors["centre"])
            self.embedding.whitening.copy_(tensors["whitening"])
        if "codebooks" in tensors:
            for codebook, base in zip(self.codebooks.values(), tensors["codebooks"], strict=True):
                codebook.base = base[: len(codebook.tokens)].to(device)
        if "covered" in tensors:
            self.covered = tensors["covered"].to(device)
        if "sizes" in tensors:
            self.initial_rms = dict(zip(names, tensors["sizes"].to(device), strict=True))
