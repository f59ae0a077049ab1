"""Our GGUF files against llama.cpp's converter, and in its server.

install.sh --dev brings the converter, and LLAMA_CPP may name another source folder. For the server,
run .ci/engines, or name the program in LLAMA_SERVER.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from blockdraft.config import DEFAULT_TARGET, Sampling
from blockdraft.draft.config import MarkovConfig, SelectorConfig
from blockdraft.eval.served import request_bodies, served_round
from blockdraft.formats import gguf_file
from blockdraft.formats.dflash import Origin, save_draft
from blockdraft.formats.export import export_draft
from blockdraft.formats.reading import load_draft
from blockdraft.inference.sequence import Request
from blockdraft.target.loading import load_target, load_tokenizer
from eval.engines import WITH_TOKENS, running, tokens_of
from tests import tiny
from tests.formats.drafts import BONUS_ANCHOR, DSPARK, REDUCED, load_in

pytestmark = pytest.mark.slow
NARROW = SelectorConfig(rank=8, top_k=4)  # whose lattice fits a tiny hidden state
LIVE = [70, 71, 72, 73]  # the only tokens that the target writes


def live_rows(rows, tokens, size=1.0):
    """Rows of an LM head under which a live token always has the highest logit."""
    weight = torch.zeros_like(rows)
    one, other = size * rows[:2]
    weight[torch.isin(tokens, torch.tensor(LIVE))] = torch.stack([one, -one, other, -other])
    return weight


@pytest.fixture
def target(tmp_path):
    """The converter takes only tokenizers that it knows. With few live tokens, a random draft
    guesses some."""
    tokenizer = load_tokenizer(DEFAULT_TARGET)
    tokenizer.save_pretrained(tmp_path / "target")
    sizes = {"hidden_size": 64, "head_dim": 16, "vocab_size": len(tokenizer)}
    model = tiny.model(**sizes, tie_word_embeddings=False)
    model.lm_head.weight.data = live_rows(model.lm_head.weight.data, torch.arange(len(tokenizer)))
    model.save_pretrained(tmp_path / "target")
    return load_target(str(tmp_path / "target"), generic=True)


def assert_same_file(ours, theirs):
    ours, theirs = gguf_file.opened(ours), gguf_file.opened(theirs)
    vocabulary = [f"tokenizer.ggml.{key}" for key in ("model", "tokens", "merges", "mask_token_id")]
    for key in [key for key in theirs.fields if key.startswith("dflash.")] + vocabulary:
        assert ours.fields[key].types == theirs.fields[key].types, key
        assert ours.fields[key].contents() == theirs.fields[key].contents(), key
    for one, other in zip(
        *(sorted(f.tensors, key=lambda t: t.name) for f in (ours, theirs)), strict=True
    ):
        assert (one.name, one.tensor_type) == (other.name, other.tensor_type)
        assert np.array_equal(one.data, other.data), one.name


def test_our_gguf_files_equal_those_of_llama_cpps_converter(target, tmp_path):
    shapes = {
        "dflash2": {
            "head": NARROW,
            "windows": (8, None),
            "softcap": 9.0,
            "input_embedding_scale": 2.0,
        },
        "dspark": DSPARK | {"own_embedding": True},
        "reduced": BONUS_ANCHOR | REDUCED | {"head": MarkovConfig(8, confidence=None)},
    }
    drafts = {name: tiny.draft(target, **shape).bfloat16() for name, shape in shapes.items()}
    for name, draft in drafts.items():
        save_draft(draft, Origin(target.identity), tmp_path / name)
        export_draft(str(tmp_path / name), "gguf", tmp_path / f"{name}.gguf")
    load_in("llama.cpp", [tmp_path / name for name in drafts])

    for name, draft in drafts.items():
        assert_same_file(tmp_path / f"{name}.gguf", tmp_path / name / "converted.gguf")
        imported = load_draft(str(tmp_path / name / "converted.gguf"))
        torch.testing.assert_close(imported.state_dict(), draft.state_dict(), rtol=0, atol=0)
        assert imported.config == replace(draft.config, num_target_layers=None)


SERVED = {
    "dspark": DSPARK,
    "bonus": BONUS_ANCHOR | {"head": MarkovConfig(8, confidence="hidden")},
    "windowed-dspark": DSPARK | {"windows": (6, 6)},
    "windowed-dflash2": {"head": NARROW, "windows": (6, 6)},
    "scaled": DSPARK | {"input_embedding_scale": 3.0, "output_multiplier": 0.25},
    "reduced-dspark": DSPARK | REDUCED | {"own_mask": True},
    "reduced-dflash": {"architecture": "dflash", "own_embedding": True} | REDUCED,
}


def live_draft(target, **shape):
    draft = tiny.draft(target, **shape)
    if draft.d2t is not None:
        draft.d2t.fill_(50)
    tokens = draft.tokens_of(torch.arange(draft.config.lm_head_rows))
    if draft.lm_head is not None:
        draft.lm_head.weight = live_rows(draft.lm_head.weight, tokens)
    if draft.config.architecture == "dspark":
        keys = draft.head.markov_w2.weight
        keys.data = live_rows(keys.data, tokens, size=0.2)
    if draft.config.architecture == "dflash2":  # dead tokens tie, and engines break ties otherwise
        draft.head.successor_codebook.weight.mul_(torch.isin(tokens, torch.tensor(LIVE))[:, None])
        draft.head.successor_codebook.weight.mul_(0.02)
    return draft


@pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="no LLAMA_SERVER")
def test_llama_server_keeps_its_plain_text_and_accepts_as_many_guesses_as_we_do(target, tmp_path):
    load_in("llama.cpp", [tmp_path / "target"])
    prompts = [tiny.ids(12, seed).tolist() for seed in range(6)]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-np", "1"]
    plain = [os.environ["LLAMA_SERVER"], "-m", str(tmp_path / "target/converted.gguf"), *exact]

    def ask(command):
        with running(command) as (server, model):
            fields = [{"prompt": ids, **WITH_TOKENS} for ids in prompts]
            replies, _ = served_round(server, request_bodies(model, fields, Sampling(), 48), 1)
        return [tokens_of(reply) for reply in replies], [reply["timings"] for reply in replies]

    expected, _ = ask([*plain, "--metrics"])
    for name, shape in SERVED.items():
        draft = live_draft(target, **shape)
        save_draft(draft, Origin(target.identity), tmp_path / name)
        command = export_draft(str(tmp_path / name), "gguf", tmp_path / f"{name}.gguf").command
        answers, timings = ask([*plain, *command.split()[3:], "-ctkd", "f32", "-ctvd", "f32"])
        ours = tiny.engine(target, draft).generate([Request(ids, 48) for ids in prompts])
        assert answers == expected == [each.tokens for each in ours], name
        accepted = [sum(each.produced) - len(each.produced) for each in ours]
        # It shortens an answer's last blocks, which changes their guesses.
        theirs = [each["draft_n_accepted"] for each in timings]
        assert theirs == pytest.approx(accepted, abs=1), name
        assert sum(accepted) > 30
