"""What a GPU would be asked to do for Qwen3-8B, on meta tensors and with mixed lengths.

The target has two of its 36 layers and the draft one of its five, since all layers are alike.
"""

import json
import runpy
import sys
import time
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AutoModelForCausalLM, Qwen3Config

from blockdraft.config import DraftSettings, Sampling
from blockdraft.draft.config import derive_config
from blockdraft.draft.network import Draft
from blockdraft.eval.benchmarking import QWEN3_8B
from blockdraft.eval.measure import batched_speed, timed
from blockdraft.eval.workload import Lengths, prepare_made_up
from blockdraft.inference import costs
from blockdraft.inference.engine import Engine
from blockdraft.inference.proposer import DraftProposer
from blockdraft.inference.runner import ModelRunner
from blockdraft.inference.sequence import Request
from blockdraft.target.adapter import Target
from blockdraft.target.cache import Span
from blockdraft.target.trace import traces
from tests import tiny
from tests.inference import recording

FLASH = torch.ops.aten._flash_attention_forward.default
HOUR = 3600


@cache
def qwen(flat=True, dtype=torch.bfloat16):
    config = Qwen3Config(num_key_value_heads=8, **QWEN3_8B | {"num_hidden_layers": 2})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    target = Target(model, "Qwen3-8B", flat=flat)
    target.uses_graphs = True
    target.free_bytes = lambda: 60 * 10**9
    return target


def draft_of(target):
    config = derive_config(target.shape, DraftSettings(draft_layers=1), 0, on_gpu=True)
    with torch.device("meta"):
        return Draft(config).to(target.dtype).requires_grad_(False)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.attention = set()  # the operator, and the shapes and strides of its first inputs
        self.queries = 0
        self.largest = 0  # of the results that are no views

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if "attention" in str(operator):
            self.attention.add((operator, *((each.shape, each.stride()) for each in args[:3])))
            self.queries += len(args[0])
        if not any(each.alias_info for each in operator._schema.returns):
            sizes = [each.numel() for each in tree_leaves(result) if torch.is_tensor(each)]
            self.largest = max([self.largest, *sizes])
        return result


@pytest.fixture
def captures(monkeypatch):
    """Meta tensors hold no values, so the host reads ones."""
    read = ModelRunner._read

    def read_ones(runner, outputs, sequences):
        ones = tree_map_only(torch.Tensor, lambda x: torch.ones_like(x, device="cpu"), outputs)
        return read(runner, ones, sequences)

    monkeypatch.setattr(ModelRunner, "_read", read_ones)
    with recording.stand_in(monkeypatch) as found:
        yield found


def test_a_prepare_meets_few_attention_shapes_and_none_of_cudnn(captures, tmp_path):
    prompts, answers = Lengths.mixed(400)
    lengths = Lengths(prompts, [2 + each // 50 for each in answers])
    with Operators() as seen:
        manifest = prepare_made_up(qwen(), lengths, 32, 64, Sampling(), tmp_path)
    assert manifest.counts["prompts"] == 400
    assert len(set(prompts)) > 250
    assert {operator for operator, *_ in seen.attention} == {FLASH}
    # Prefills of 128 to 4,096 tokens, and 12 sizes of a batch of up to 64 rows.
    assert len(seen.attention) <= 32 + 12
    assert len(captures) <= 1 + 12 * 3  # each under a bound of 1,024, 2,048 or 4,096 keys


def test_the_targets_passes_for_training_pad_little_and_read_nothing_back():
    """A read from a meta tensor would raise."""
    lengths = torch.tensor(Lengths.mixed(160)).sum(dim=0).split(8)
    with Operators() as seen:
        for pack in lengths:
            wanted = [(tiny.ids(n), torch.arange(n // 2, n)) for n in pack.tolist()]
            found = traces(qwen(), wanted, (0, 1))
            assert [len(each.features) for each in found] == pack.tolist()
    assert {operator for operator, *_ in seen.attention} == {FLASH}
    assert all(shape[0] % 128 == 0 for _, (shape, _), _, _ in seen.attention)
    assert seen.queries / 2 < 1.02 * sum(pack.sum() for pack in lengths)


@pytest.mark.parametrize("flat", [True, False])
def test_the_draft_makes_no_copy_of_a_long_context(flat):
    target = qwen(flat)
    proposer = DraftProposer(draft_of(target), target)
    draft_cache = type(target.new_flat_cache(0) if flat else target.probed)(1, 32_000)
    span = Span.at(0, [30_000], 1, target.device)
    features = target.embedding.new_empty(1, 1, proposer.draft.fc.in_features)
    proposer.observe(features, span, draft_cache)
    one = span.positions[:, 0]
    with torch.no_grad(), Operators() as seen:
        proposer.states(one, one, one, span, draft_cache)
    keys = 30_000 * 8 * 128
    assert seen.largest < (0.01 if flat else 0.51) * keys  # over rows, it holds the scores


def test_over_rows_a_gpus_attention_is_neither_cudnns_nor_the_unfused_one(monkeypatch):
    calls = []

    def noted(queries, keys, values, *arguments, **options):
        calls.append((torch.backends.cuda.cudnn_sdp_enabled(), queries.shape[1], keys.shape[1]))
        return queries

    target = qwen(False, torch.float32)
    monkeypatch.setattr("blockdraft.target.attention.scaled_dot_product_attention", noted)
    traces(target, [(tiny.ids(n), torch.arange(n)) for n in (50, 5000)], ())
    assert set(calls) == {(False, 32, 32), (False, 8, 8)}


def test_no_capture_falls_into_evals_timings_or_the_planners(captures, monkeypatch):
    """On this clock each reading takes a second, and each capture an hour."""
    readings = iter(range(10**9))
    monkeypatch.setattr(time, "perf_counter", lambda: next(readings) + HOUR * len(captures))
    monkeypatch.setattr(costs, "MEASURED_TOKENS", (1, 16, 128))
    target = qwen()
    models = tiny.models(target, draft_of(target))
    # The first answer ends at once, so that not even the warm-up measures the costs.
    asked = [(30, 1), (1020, 8), (5000, 3), (200, 6)]
    requests = [Request(tiny.ids(length, length).tolist(), limit) for length, limit in asked]
    tree = models.tree_engine()

    found = tiny.measured({"chain": models.chain_engine(), "tree": tree}, requests)
    assert found["timed_prompts"] == 4
    speeds = [found["tokens_per_second"], found["plain_tokens_per_second"]]
    assert [*speeds, found["tuned"]["tokens_per_second"]] == [18 / 4] * 3
    (table,) = tree.planner.cost_tables.values()
    assert (*table.seconds, table.draft_seconds) == (1, 1, 1, 0)
    assert table.context == ((0, 0, 0), 0)

    before = len(captures)
    engines = models.chain_engine(3), models.plain_engine(3)
    batched = batched_speed(*engines, requests)
    assert (batched["tokens_per_second"], batched["plain_tokens_per_second"]) == (18, 18)
    assert 20 < before < len(captures) - 4
    assert [each.runner.cache.nbytes() for each in engines] == [0, 0]


def test_no_compilation_falls_into_a_timing(monkeypatch):
    compiled = []
    monkeypatch.setattr(time, "perf_counter", lambda: HOUR * len(compiled))
    engine = Engine(tiny.target())
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: compiled.append(1) or graph)
    engine.target.lm_head.register_forward_hook(lambda module, inputs, logits: double(logits))
    assert timed(engine, Request([1, 2], 3)).seconds == 0
    assert compiled


@pytest.mark.slow
def test_regeneration_keeps_200_rows_busy_and_reads_little_more_than_it_needs(
    repository, monkeypatch, capsys
):
    """With all 36 layers. In so short a run, the last answers weigh more than in a real one."""
    script = str(repository / "eval/regeneration_replay.py")
    monkeypatch.setattr(sys, "argv", [script, "--prompts", "1800", "--caches", "flat"])
    runpy.run_path(script, run_name="__main__")
    found = json.loads(capsys.readouterr().out)["flat"]
    assert found["busy_rows"] >= 200
    assert 1 <= found["read_over_needed"] < 1.2
    assert found["cache_gb"] < 80 - 16.4 - 5
    assert found["graphed_steps"] == found["steps"] > 15 * found["prefills"]
    assert found["graphs"] <= 18 * 3
