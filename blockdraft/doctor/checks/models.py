"""Models and data at random, the same in every process."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from blockdraft.budget import Goal
from blockdraft.config import DraftSettings, FeatureSettings
from blockdraft.data.domains import Mixture
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.doctor.checks.measuring import device_of, dtype_of
from blockdraft.doctor.findings import Site
from blockdraft.draft.config import derive_config
from blockdraft.draft.network import Draft
from blockdraft.target.adapter import Target
from blockdraft.train.state import Recipe, Setup, TrainState
from blockdraft.train.trainer import Execution, Trainer

VOCABULARY = 2048  # too small for sampling to be compiled, which has a check of its own
SHARPNESS = 2.0  # of the queries. Even attention would hide which keys were read.
LEARNING_RATE = 1e-3


def random_model(site: Site, width: int, layers: int = 2) -> Any:
    """A Qwen3 of this hidden size, with four heads to a KV head."""
    head_dim = min(128, width // 4 // 16 * 16)
    heads = width // head_dim // 4 * 4
    config = Qwen3Config(
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        head_dim=head_dim,
        vocab_size=VOCABULARY,
        initializer_range=width**-0.5,
    )
    torch.manual_seed(0)
    with device_of(site):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype_of(site))
    model.eval().requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.fill_(SHARPNESS)
    return model


def random_draft(target: Target, **settings: Any) -> Draft:
    """In a GPU's shape. Unlike a new student's, none of its layers starts by adding nothing."""
    torch.manual_seed(0)
    asked = DraftSettings(draft_layers=2, **settings)
    return Draft(derive_config(target.shape, asked, 0, on_gpu=True))


def random_ids(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


class Training:
    """A target, a draft to start from, and one global batch of mixed lengths up to `length`."""

    def __init__(self, site: Site, width: int, sequences: int, anchors: int, length: int) -> None:
        target = Target(random_model(site, width), "random", flat=False)
        self.in_bf16 = target.dtype == torch.bfloat16
        self.draft = random_draft(target)
        lengths = [length - n * 3 * length // (4 * sequences) for n in range(sequences)]
        self.samples = [Sample(random_ids(each, seed=each), each // 4) for each in lengths]
        self.data = Mixture([self.samples])
        self.recipe = Recipe(sequences, anchors, LEARNING_RATE, VOCABULARY, seed=0)
        taps = self.draft.config.target_layer_ids
        self.features = Features(target, taps, [Path(site.folder)], FeatureSettings("live"))

    def trainer(self, **options: Any) -> Trainer:
        """With these fields of `Execution`."""
        state = TrainState(Setup(self.draft.config, self.recipe), goal=Goal(None))
        execution = Execution(in_bf16=self.in_bf16, **options)
        return Trainer(state, self.features, self.samples, execution, self.draft)
