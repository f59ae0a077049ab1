"""The published DFlash recipe (arXiv 2602.06036), to train against.

AdamW with a cosine schedule, cross-entropy on the answer's own tokens with position decay, and the
whole vocabulary. It has one layer of the target's shape and blocks of 8, and reads the same cached
features through the same forward as our recipe.
"""

import math
from dataclasses import replace

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from blockdraft.data.batches import collate, draw_step, micro_batches
from blockdraft.data.domains import Mixture
from blockdraft.data.features import Features
from blockdraft.draft.config import DraftConfig
from blockdraft.draft.network import Draft
from blockdraft.target.loading import trains_in_bf16
from blockdraft.train.loss import slot_weights

SEQUENCES, ANCHORS = 8, 16
WARMUP_SHARE = 0.04


class Baseline:
    def __init__(self, config: DraftConfig, features: Features, data: Mixture, rate: float) -> None:
        self.features = features
        self.data = data
        self.rate = rate
        self.steps = 0
        target = features.target
        torch.manual_seed(0)
        self.draft = Draft(
            replace(config, head=None, convolution=None, mlp_size=target.shape.mlp_size)
        )
        for module in self.draft.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
        self.draft.to(target.device)
        self.optimizer = torch.optim.AdamW(self.draft.parameters(), rate, fused=True)
        self.in_bf16 = trains_in_bf16("auto", target)
        self.lm_head = target.lm_head_weight.to(torch.bfloat16 if self.in_bf16 else torch.float32)

    def step(self, progress: float) -> None:
        """`progress` is the share of the time that is spent."""
        target = self.features.target
        guesses = self.draft.config.guesses
        drawn = draw_step(self.data, 0, self.steps, SEQUENCES, ANCHORS)
        for items in micro_batches(drawn, SEQUENCES):
            batch = collate(items, self.features, guesses)
            weights = (slot_weights(guesses).to(target.device) * batch.trained)[batch.trained]
            with torch.autocast(target.device.type, torch.bfloat16, enabled=self.in_bf16):
                states = self.draft(
                    target.embedding,
                    batch.anchor_tokens,
                    batch.anchors,
                    self.draft.context(batch.features.float()),
                )
                logits = states[batch.trained] @ self.lm_head.T
                losses = cross_entropy(logits, batch.top_ids[batch.trained][:, 0], reduction="none")
            (losses @ weights / weights.sum()).backward()
        nn.utils.clip_grad_norm_(self.draft.parameters(), 1.0)
        falling = max(0.0, progress - WARMUP_SHARE) / (1 - WARMUP_SHARE)
        factor = min(progress / WARMUP_SHARE, (1 + math.cos(math.pi * falling)) / 2)
        self.optimizer.param_groups[0]["lr"] = self.rate * factor
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
