"""Tiny random targets, drafts and samples, made with the real classes."""

import copy
import json
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from blockdraft.budget import Budget, Goal
from blockdraft.config import DraftSettings, FeatureSettings
from blockdraft.data.domains import Domain
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.draft.config import derive_config
from blockdraft.draft.network import Draft
from blockdraft.eval.figures import domain_results
from blockdraft.eval.measure import time_prompts
from blockdraft.inference.engine import Engine
from blockdraft.inference.models import Models
from blockdraft.inference.proposer import DraftProposer
from blockdraft.target.adapter import Target
from blockdraft.target.chat import Chat
from blockdraft.train.state import Setup, TrainState
from blockdraft.train.student import Student
from blockdraft.train.trainer import Execution, Trainer

SPECIAL = ["<|end|>", "<|start|>", "<|spare|>"]
VOCABULARY = 256 + len(SPECIAL)
END = 256
# The default recipe keeps a draft from learning its answers by heart. These flags let it.
MEMORIZING = (
    *("--context-share", 1, "--feature-loss", 0, "--weight-decay", 0.05, "--slot-decay", 1),
    *("--draft-mlp-size", 24),
)
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "vocab_size": VOCABULARY,
    "initializer_range": 0.3,  # wide, so that answers vary and logits are far apart
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def tokenizer(template=TEMPLATE, special=SPECIAL):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=next(iter(special), None), chat_template=template
    )


def model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    own = DELTA_NET if family.startswith("qwen3_5") else {}
    made = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | own | changes))
    for name, weight in made.named_parameters():
        if name.endswith("A_log"):  # as initialized, a state is forgotten within a token
            weight.data.fill_(-3)
    return made.eval()


def target(source=None):
    return Target(copy.deepcopy(source) if source else model(), "tiny")


def save_target(folder, **changes):
    model(**{"eos_token_id": END} | changes).save_pretrained(folder)
    saved = tokenizer()
    if changes.get("eos_token_id", END) is None:  # a target whose answers never end
        saved.eos_token = None
    saved.save_pretrained(folder)
    return folder


def config(target, architecture="dflash2", block_size=4, layers=2, **changes):
    asked = DraftSettings(
        architecture,
        block_size,
        layers,
        draft_mlp_size=target.shape.mlp_size // 2,
        sample_from_anchor=architecture == "dspark",
    )
    return replace(derive_config(target.shape, asked, 0, on_gpu=False), **changes)


def shaken(module, seed=0):
    """Move every weight off its start, where convolutions and the selector do nothing."""
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return module


def draft(target, seed=0, **options):
    torch.manual_seed(seed)
    made = shaken(Draft(config(target, **options)), seed)
    for name, tensor in made.frozen_tensors().items():
        if name == "d2t":  # rising ids, as speculators needs them
            kept = torch.randperm(made.config.vocab_size)[: len(tensor)].sort().values
            tensor.copy_(kept - torch.arange(len(tensor)))
        else:
            tensor.normal_(std=0.3)
    return made.to(target.dtype).requires_grad_(False)


def student(target, **options):
    torch.manual_seed(0)
    in_bf16 = target.dtype == torch.bfloat16
    return Student(config(target, **options), target, target.shape.vocab_size, in_bf16)


def features(student, folder, mode="live"):
    taps = student.draft.config.target_layer_ids
    return Features(student.target, taps, [folder], FeatureSettings(mode))


def trainer(target, samples, recipe, folder, steps=None, shape=None, **execution):
    state = TrainState(Setup(shape or config(target), recipe), goal=Goal(steps))
    taps = state.setup.config.target_layer_ids
    live = Features(target, taps, [folder], FeatureSettings("live"))
    execution = Execution(in_bf16=target.dtype == torch.bfloat16, **execution)
    return Trainer(state, live, samples, execution)


def engine(target, draft, planner=None, batch_size=1):
    return Engine(target, DraftProposer(draft, target), planner, batch_size)


def models(target, draft):
    return Models(target, draft, Chat(tokenizer()))


def measured(engines, requests):
    """The figures of eval, with every request timed."""
    timed = time_prompts("", engines, requests, Budget(None))
    proposer = engines["chain"].proposer
    return domain_results(list(timed.values()), proposer.guesses if proposer else 0)


def stored_samples(run, held_out=False):
    return Domain.open(run).samples(held_out)


def ids(count, seed=0, vocabulary=256):
    return torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(seed))


def sample(prompt, answer, seed=0):
    return Sample(ids(prompt + answer, seed), prompt)


def poison(paths):
    """Make cached features give a loss that is not finite."""
    for path in paths:
        tensors = load_file(path)
        save_file(tensors | {"top_logits": tensors["top_logits"] * torch.nan}, path)


def reference_answer(model, prompt, count):
    """What transformers' own `generate` says."""
    inputs = torch.tensor([prompt])
    output = model.generate(
        inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def chat(*turns):
    """A record whose turns go user, assistant, user and so on."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": t} for i, t in enumerate(turns)]}
