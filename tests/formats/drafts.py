"""What the tests of formats share: shapes, a draft's outputs, and other projects' processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import tiny

DSPARK = {"architecture": "dspark"}
BONUS_ANCHOR = DSPARK | {"sample_from_anchor": False}
REDUCED = {"own_lm_head": True, "draft_vocab_size": 100}
REFERENCE = Path(sys.prefix, "reference")
LLAMA_CPP = Path(os.environ.get("LLAMA_CPP") or REFERENCE / "llama.cpp")


def inputs(target):
    """For a draft with two taps."""
    generator = torch.Generator().manual_seed(0)
    return {
        "ids": tiny.ids(24)[None],
        "features": torch.randn(1, 24, 2 * target.shape.hidden_size, generator=generator),
        "anchors": torch.tensor([3, 9, 17]),
    }


def outputs(draft, target):
    """After the true tokens: logits [anchors, guesses, rows of its LM head], and confidence."""
    ids, features, anchors = inputs(target).values()
    context = draft.context(features)
    hidden = draft(target.embedding, ids[:, anchors], anchors[None], context)[0]
    previous = ids[0, anchors[:, None] + torch.arange(draft.config.guesses)]
    lm_head = target.lm_head_weight if draft.lm_head is None else draft.lm_head.weight
    logits = draft.scale_logits(hidden @ lm_head.T)
    if draft.head is not None:
        keys = draft.head.keys(torch.arange(len(lm_head)))
        logits = logits + draft.head.queries(hidden, previous) @ keys.T
    confidence = draft.confidence(hidden, previous)
    return {"logits": logits} | ({} if confidence is None else {"confidence": confidence})


def load_in(package, folders):
    python = sys.executable
    variables = {"PYTHONPATH": str(REFERENCE), "LLAMA_CPP": str(LLAMA_CPP)}
    if package == "vllm":
        python = os.environ.get("VLLM_PYTHON") or pytest.skip("no VLLM_PYTHON")
        variables = {"VLLM_TARGET_DEVICE": "cpu"}  # which its CUDA wheel also offers
    elif sys.platform != "linux" and package == "sglang":
        pytest.skip("SGLang has wheels for Linux only")
    command = [python, Path(__file__).with_name("loaders.py"), package, *folders]
    subprocess.run(command, check=True, env=os.environ | variables)
