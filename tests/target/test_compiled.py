"""The CPU kernels, against torch in fp64 and against transformers."""

import copy
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blockdraft.inference.planner import FixedTreePlanner
from blockdraft.inference.sequence import Request
from blockdraft.inference.tree import Tree, as_nodes
from blockdraft.target.adapter import Target
from blockdraft.target.cache import Span
from blockdraft.target.compiled import library
from blockdraft.target.compiled.decoder import CompiledDecoder
from blockdraft.target.compiled.linear import CompiledLinear
from blockdraft.target.decoders import FusedDecoder
from blockdraft.target.packed import packed_linear
from tests import tiny

pytestmark = pytest.mark.skipif(library.kernels() is None, reason="needs x86 Linux and g++")

CPU = torch.device("cpu")
INSTRUCTIONS = sorted({"AVX2", torch.backends.cpu.get_cpu_capability()})
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "intermediate_size": 43},
    "mistral": {"sliding_window": 5, "head_dim": 32, "num_key_value_heads": 1},
    "qwen2": {"head_dim": 64, "num_key_value_heads": 4},
    "qwen3": {"head_dim": 128},
}


@pytest.fixture(autouse=True)
def three_threads():
    """So that the work is split, and unevenly."""
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@cache
def compiled_and_exact(family, instructions):
    sizes = {"initializer_range": 0.05, "num_hidden_layers": 2}
    model = tiny.shaken(tiny.model(family, **FAMILIES[family], **sizes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
        compiled = Target(copy.deepcopy(model), "tiny")
    assert isinstance(compiled.decoder, CompiledDecoder)
    return compiled, Target(model.double(), "tiny", generic=True)


@given(
    instructions=st.sampled_from(INSTRUCTIONS),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    rows=st.integers(0, 26) | st.just(131),
    inputs=st.sampled_from([1, 37, 768, 1601]),
    outputs=st.integers(1, 130),
    has_bias=st.booleans(),
)
def test_the_matmul_has_fp32s_accuracy_at_any_shape(
    instructions, dtype, rows, inputs, outputs, has_bias
):
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs).to(dtype)
    bias = torch.randn(outputs) if has_bias else None
    states = torch.randn(inputs, rows).T
    found = CompiledLinear(library.load("g++", instructions), weight, bias)(states)
    exact = states.double() @ weight.double().T + (bias if has_bias else 0)
    torch.testing.assert_close(found.double(), exact, atol=5e-6 * inputs**0.5, rtol=0)


@pytest.mark.parametrize(
    ("stored", "scale", "held"),
    [
        (torch.bfloat16, 0.1, torch.float16),
        (torch.float32, 0.1, torch.float32),
        (torch.bfloat16, 1e-6, torch.float32),
        (torch.bfloat16, 1e6, torch.float32),
    ],
)
def test_the_kernel_gets_16_bits_only_where_that_loses_nothing(stored, scale, held):
    torch.manual_seed(0)
    assert packed_linear((scale * torch.randn(96, 256)).to(stored).float()).packed.dtype == held


@pytest.mark.parametrize("instructions", INSTRUCTIONS)
@given(
    family=st.sampled_from(list(FAMILIES)),
    starts=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    parents=st.lists(st.integers(0, 99), max_size=20),
)
def test_trees_in_rows_of_any_lengths_give_the_states_of_transformers_layers(
    instructions, family, starts, parents
):
    rows = len(starts)
    width = 1 + len(parents)
    tree = Tree([0] * width, [0] + [parent % node for node, parent in enumerate(parents, 1)])
    ancestors = as_nodes([tree] * rows, width).ancestors
    chain = Span.at(1, starts, width, CPU)
    positions = chain.slots[:, :1] + ancestors.sum(dim=-1) - 1
    span = Span(chain.rows, chain.slots, positions, chain.end, ancestors)

    found = []
    for target in compiled_and_exact(family, instructions):
        kv_cache = target.new_cache(1 + rows, 61)
        before = target(
            tiny.ids(rows * 40).view(rows, 40), Span.at(1, [0] * rows, 40, CPU), kv_cache
        )
        after = target(tiny.ids(rows * width, 1).view(rows, width), span, kv_cache, (0,))
        found.append([before, after, kv_cache.pools])
    torch.testing.assert_close(*found, atol=5e-4, rtol=1e-4, check_dtype=False)


def test_a_pass_that_keeps_nothing_needs_no_cache():
    ids = tiny.ids(66).view(2, 33)
    targets = compiled_and_exact("mistral", INSTRUCTIONS[-1])
    found = [target(ids, Span.at(0, [0, 0], 33, CPU), None, (0, 1)) for target in targets]
    torch.testing.assert_close(*found, atol=5e-4, rtol=1e-4, check_dtype=False)


def test_greedy_output_after_a_long_prompt_equals_transformers_generate():
    model = tiny.model("qwen3", head_dim=16, max_position_embeddings=1024)
    target = tiny.target(model)
    prompts = [tiny.ids(length, seed=length).tolist() for length in (600, 9)]
    engine = tiny.engine(target, tiny.draft(target), FixedTreePlanner(9), batch_size=2)
    answers = engine.generate([Request(prompt, 12) for prompt in prompts])
    assert [a.tokens for a in answers] == [tiny.reference_answer(model, p, 12) for p in prompts]


def test_prompts_that_share_a_prefix_and_a_prefill_equal_transformers_generate():
    model = tiny.model("mistral", **FAMILIES["mistral"])
    target = tiny.target(model)
    assert isinstance(target.decoder, CompiledDecoder)
    shared = tiny.ids(24).tolist()
    prompts = [shared + tiny.ids(length, seed=length).tolist() for length in (3, 20, 21, 22, 5)]
    engine = tiny.engine(target, tiny.draft(target), batch_size=4)
    answers = engine.generate([Request(prompt, 8) for prompt in prompts])
    assert [a.tokens for a in answers] == [tiny.reference_answer(model, p, 8) for p in prompts]


@pytest.mark.parametrize(("row", "start"), [(2, 0), (0, 7)])
def test_a_pass_outside_the_cache_is_an_error_and_no_stray_write(row, start):
    target, _ = compiled_and_exact("llama", INSTRUCTIONS[-1])
    with pytest.raises(IndexError):
        target(tiny.ids(2)[None], Span.at(row, [start], 2, CPU), target.new_cache(2, 8))


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("no-such-compiler", "no-such-compiler is not installed"), ("env false", "env false failed")],
)
def test_without_a_working_compiler_torch_runs_the_target_and_says_so(
    compiler, reason, monkeypatch, capsys
):
    monkeypatch.setenv("CXX", compiler)
    assert isinstance(tiny.target(tiny.model(head_dim=16)).decoder, FusedDecoder)
    assert capsys.readouterr().err.count(f"The CPU kernels are not available ({reason})") == 1
