"""`--features server`, against HTTP servers that speak as vLLM and SGLang do."""

import json
import math
import os
import runpy
import shlex
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from blockdraft.data import server as client
from blockdraft.data.capture import connecting, features, sglang, vllm, vllm_files
from blockdraft.data.domains import Domain
from blockdraft.data.shares import Shares
from blockdraft.errors import InputError
from blockdraft.formats.reading import read_config
from blockdraft.target.adapter import Target
from tests import tiny
from tests.conftest import in_process as run_command
from tests.data.capture_servers import ABORT, DROP, GARBLE, STALL, Sglang, Vllm, running
from tests.run.test_launch import assert_same_training, launch, started

TAPS = "--target-layer-ids", 2, 0  # not in the order in which engines give them
IDS = {"vllm": [1, 3, 4], "sglang": [0, 2]}
SCHEDULE = "--global-batch", 3, "--micro-batch", 2, "--steps", 4, "--checkpoint-every", 2
RECIPE = *TAPS, *SCHEDULE
SGLANG_TYPES = Path(sys.prefix) / "reference/sglang/api/v1/api_types.py"


@pytest.fixture
def serve(target_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "PAUSES", (0.01,) * 3)
    monkeypatch.setattr(client, "CLOSING_SECONDS", 0.1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    with ExitStack() as stack:

        def start(engine, ids=None, model=None, folder="states"):
            model = model or AutoModelForCausalLM.from_pretrained(target_folder)
            ids = IDS[engine] if ids is None else ids
            server = Vllm(model, ids, tmp_path / folder) if engine == "vllm" else Sglang(model, ids)
            server.flags = "--features", "server", "--server", server.url
            return stack.enter_context(running(server))

        yield start


@pytest.fixture
def train(cli, prepared, tmp_path):
    def run(server, *flags, status=0):
        where = "--data", prepared, "--out", tmp_path / "run"
        return cli("train", *where, *RECIPE, *server.flags, *flags, status=status)

    return run


@pytest.fixture(scope="module")
def in_process(prepared, tmp_path_factory):
    out = tmp_path_factory.mktemp("in_process")
    flags = "--data", prepared, "--out", out, *RECIPE, "--features", "live"
    assert run_command("train", *flags) == 0
    return out


@pytest.fixture
def no_target(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("the whole target was loaded")

    monkeypatch.setattr(Target, "__init__", refuse)


def lines(run, key):
    return [json.loads(each).get(key) for each in (run / "metrics.jsonl").read_text().splitlines()]


def assert_same_losses(ours, expected):
    """Features are rounded to bf16, so the least difference before can move one by 0.4%."""
    assert lines(ours, "loss") == pytest.approx(lines(expected, "loss"), rel=1e-3)
    key = "validation_acceptance_length"
    assert lines(ours, key) == lines(expected, key)


@pytest.mark.parametrize(
    ("engine", "ids"), [*IDS.items(), ("vllm", [0, 1, 3]), ("sglang", [0, 1, 2])]
)
def test_the_loss_is_that_of_the_target_in_process(
    engine, ids, serve, train, in_process, no_target, tmp_path
):
    server = serve(engine, ids)
    assert "Warning: the server" not in train(server).err
    assert_same_losses(tmp_path / "run", in_process)
    origins = [read_config(str(run / "draft"))[1] for run in (tmp_path / "run", in_process)]
    assert origins[0] == origins[1]
    assert not list(tmp_path.glob("states/*"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"final_logit_softcapping": 3.0, "attn_logit_softcapping": None}),
        ("cohere", {"logit_scale": 0.5}),
    ],
)
def test_the_kind_of_final_norm_is_found_and_the_last_layer_can_be_read(
    family, changes, cli, serve, prompts, tmp_path
):
    target = tiny.save_target(tmp_path / "target", family=family, **changes)
    model = AutoModelForCausalLM.from_pretrained(target)
    data = "--target", target, "--data", prompts, "--max-new-tokens", 8, "--max-prompts", 6
    cli("prepare", *data, "--out", tmp_path / "data")
    flags = "train", "--data", tmp_path / "data", *SCHEDULE, "--target-layer-ids", 3, 1, "--out"
    cli(*flags, tmp_path / "own")
    cli(*flags, tmp_path / "run", *serve("vllm", [2, 4], model).flags)
    assert_same_losses(tmp_path / "run", tmp_path / "own")
    refused = cli(*flags, tmp_path / "other", *serve("sglang", [1, 3], model).flags, status=2)
    assert "SGLang cannot give the last layer" in refused.err


def novel_target(folder):
    """transformers has no class for it, and its config names code that must not run."""
    tiny.save_target(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "novel.py").write_text("raise SystemExit('remote code ran')")
    return model


def refused_target(folder):
    """The adapter cannot run its convolution layers."""
    kinds = ["conv", "full_attention"] * 2
    tiny.save_target(folder, family="lfm2", layer_types=kinds, block_auto_adjust_ff_dim=False)
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("engine", "make"), [("vllm", novel_target), ("sglang", novel_target), ("vllm", refused_target)]
)
def test_a_target_that_cannot_be_loaded_goes_from_prompts_to_an_export(
    engine, make, cli, serve, prompts, no_target, tmp_path
):
    server = serve(engine, model=make(tmp_path / "target"))
    run = tmp_path / "run"
    flags = "--target", tmp_path / "target", "--data", prompts, "--max-new-tokens", 6, "--out", run
    flags += "--target-layer-ids", 0, 2, *SCHEDULE
    cli("run", *flags, status=2)
    shown = cli("run", *flags, *server.flags)
    is_unproved = (engine, make) == ("vllm", novel_target)
    assert ("layers 0, 2 cannot be computed here" in shown.err) == is_unproved
    assert json.loads((run / "report.json").read_text())["overall"]["acceptance_length"] >= 1

    cli("eval", "--run", run, "--estimate", *server.flags, "--json", tmp_path / "eval.json")
    assert json.loads((tmp_path / "eval.json").read_text())["overall"]["target_agreement"] == 1
    assert not list(tmp_path.glob("states/*"))
    cli("export", "--draft", run / "draft", "--format", engine, "--out", tmp_path / "export")


def test_logged_answers_are_prepared_before_any_server_runs(cli, serve, no_target, tmp_path):
    server = serve("vllm", model=novel_target(tmp_path / "target"))
    logs = tiny.write_jsonl(tmp_path / "logs.jsonl", [tiny.chat(f"Q{n}", "So.") for n in range(6)])
    flags = "--target", tmp_path / "target", "--data", logs, "--answers", "keep"
    unused = "--server", server.url  # as from a shared config file
    cli("prepare", *flags, "--out", tmp_path / "run", "--features", "server", *unused)
    assert not server.requests
    cli("run", *flags, "--out", tmp_path / "run", *RECIPE, *server.flags)
    assert {body["max_tokens"] for body in server.requests} == {1}


@pytest.mark.parametrize("ids", [[], [2]])
def test_prepare_takes_answers_from_a_server_with_any_layers_or_none(
    ids, cli, serve, prompts, no_target, tmp_path
):
    server = serve("vllm", model=novel_target(tmp_path / "target"))
    server.ids = ids
    flags = "--target", tmp_path / "target", "--data", prompts, "--max-new-tokens", 3
    cli("prepare", *flags, "--max-prompts", 4, "--out", tmp_path / "run", *server.flags)
    assert len(server.requests) == 4
    assert not list(tmp_path.glob("states/*"))


def test_a_flag_for_features_overrides_the_server(cli, serve, prepared, trained, tmp_path):
    server = serve("sglang")
    shared = tmp_path / "shared.yaml"
    shared.write_text(f"features: server\nserver: {server.url}\n")
    flags = "--data", prepared, "--out", tmp_path / "run", "--steps", 1
    cli("train", *flags, "--config", shared, "--features", "auto")
    flags = "--run", trained, "--estimate", "--server", server.url, "--features", "live"
    assert "Remove one" in cli("eval", *flags, status=2).err
    assert not server.requests


def test_estimates_and_comparisons_are_those_of_the_target_in_process(
    cli, serve, trained, in_process, tmp_path
):
    tokenizer = tiny.tokenizer()
    answers = [tokenizer.decode(each.answer) for each in tiny.stored_samples(trained)][:3]
    records = [tiny.chat(f"Count to {n}?", answer) for n, answer in enumerate(answers)]
    logs = tiny.write_jsonl(tmp_path / "logs.jsonl", records)
    server = serve("sglang", [0, 1, 2])
    shared = tmp_path / "shared.yaml"
    shared.write_text(f"features: server\nserver: {server.url}\n")
    for command in (["eval"], ["compare", "--against", in_process / "draft"]):
        flags = *command, "--draft", trained / "draft", "--prompts", logs, "--estimate", "--json"
        cli(*flags, tmp_path / f"own-{command[0]}.json")
        own = json.loads((tmp_path / f"own-{command[0]}.json").read_text())
        for way in (["--server", server.url], ["--config", shared]):
            server.requests.clear()
            cli(*flags, tmp_path / f"{command[0]}.json", *way)
            served = json.loads((tmp_path / f"{command[0]}.json").read_text())
            assert served["domains"] == own["domains"]
            assert len(server.requests) > len(records)

    server.requests.clear()
    decoding = "eval", "--draft", trained / "draft", "--prompts", logs, "--max-new-tokens", 2
    cli(*decoding, "--config", shared, "--timed", 0)
    assert not server.requests
    assert "Add --estimate" in cli(*decoding, *server.flags, status=2).err


@pytest.mark.parametrize(
    ("engine", "ids", "seed", "message"),
    [
        ("vllm", [], 0, "gives no hidden states"),
        ("vllm", [1, 3], 0, "another model or other layer ids"),
        ("vllm", [1, 4], 0, "gives 2 layers, and this needs 3"),
        ("vllm", [0, 2, 4], 0, "its ids count from 1"),
        ("vllm", [2, 3, 4], 0, "gives layer 1 where the draft reads layer 0"),
        ("vllm", [1, 2, 4], 0, "gives layer 1 where the draft reads layer 2"),
        ("vllm", [0, 1, 2], 0, "gives layer 1 where the draft reads layer 2"),
        ("vllm", [1, 3, 4], 1, "another model or other layer ids"),
        ("sglang", [1, 2], 0, "has the layer ids 1, 2, and this needs 0, 2"),
        ("sglang", [2, 0], 0, "has the layer ids 2, 0, and this needs 0, 2"),
        ("sglang", [0, 2], 1, "has another model"),
    ],
)
def test_another_model_or_other_layers_are_refused_with_the_right_command(
    engine, ids, seed, message, serve, train, target_folder, tmp_path
):
    server = serve(engine, ids, tiny.model(seed=seed))
    reason, command = train(server, status=2).err.splitlines()[-2:]
    assert message in reason
    words = shlex.split(command)
    assert {str(target_folder), str(server.server_port), "127.0.0.1"} < set(words)
    if engine == "vllm":
        stated = json.loads(words[words.index("--speculative-config") + 1])["draft_model_config"]
        assert stated["hf_config"]["eagle_aux_hidden_state_layer_ids"] == IDS[engine]
    else:
        assert "--return-aux-hidden-state-layer-ids 0 2 --" in command
    assert not list(tmp_path.glob("states/*"))
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize("engine", IDS)
def test_other_layers_under_the_same_tables_are_refused(engine, serve, train):
    model = tiny.model()
    model.model.layers = tiny.model(seed=1).model.layers
    assert (
        "none of its states is that of layer 0" in train(serve(engine, None, model), status=2).err
    )


def test_the_name_of_vllms_folder_tells_its_layers(serve, train, in_process, tmp_path, monkeypatch):
    monkeypatch.setattr(connecting, "first_layers", lambda *_: [])
    name = Path(vllm.FOLDER).name
    other = serve("vllm", [2, 3, 4], folder=f"{name}2-3-4")
    assert "layer ids 2, 3, 4, and this needs 1, 3, 4" in train(other, status=2).err
    train(serve("vllm", [1, 2, 3, 4], folder=f"{name}1-2-3-4"))
    assert_same_losses(tmp_path / "run", in_process)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"return_aux_hidden_state_layer_ids": None}, "gives no hidden states"),
        ({"aux_hidden_state_capture": "eagle3"}, "does not number its layers as DFlash"),
        ({"disable_radix_cache": False}, "would leave out"),
        ({"chunked_prefill_size": 8192}, "would leave out"),
    ],
)
def test_sglangs_settings_are_checked(changes, message, serve, train):
    server = serve("sglang")
    server.info |= changes
    assert message in train(server, status=2).err


def test_wrong_flags_and_servers_are_refused(cli, serve, train, prepared, tmp_path):
    flags = "train", "--data", prepared, "--out", tmp_path / "run"
    shown = cli(*flags, "--features", "server", status=2).err
    assert all(each in shown for each in ("needs --server", "\nvllm serve", "sglang.launch_server"))
    server = serve("sglang")
    assert "Add --features server" in cli(*flags, "--server", server.url, status=2).err
    assert "Remove --shard-target" in train(server, "--shard-target", status=2).err
    server.limit = 30
    assert "has a shorter context" in train(server, status=2).err
    server.cached_tokens = 3
    assert "gives 21 states for 24 tokens" in train(server, status=2).err
    server.info = None
    assert "hides /server_info" in train(server, status=2).err
    server.name = "llamacpp"
    assert "neither vLLM nor SGLang" in train(server, status=2).err


def test_a_folder_that_is_not_shared_is_named(serve, train, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_files, "APPEARING_SECONDS", 0.05)
    server = serve("vllm")
    server.named_folder = tmp_path / "elsewhere"
    assert "Set its shared_storage_path" in train(server, status=2).err
    assert len(server.requests) == 1


@pytest.mark.parametrize("ids", [None, [1, 2, 4]])
def test_a_file_that_is_not_the_prompts_is_never_deleted(ids, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"weight": torch.ones(1)} | ({"token_ids": torch.tensor(ids)} if ids else {}), path)
    with pytest.raises(InputError, match="Check --server"):
        vllm_files.take_states(path, [1, 2, 3])
    assert path.exists()


def test_a_write_that_failed_leaves_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_files, "APPEARING_SECONDS", 0.05)
    lock = tmp_path / "cmpl-1.safetensors.lock"
    lock.touch()
    with pytest.raises(OSError, match="whose disk may be full"):
        vllm_files.take_states(lock.with_suffix(""), [1])
    assert not lock.exists()


@pytest.mark.parametrize(("most_gb", "count"), [(20, 9), (0, 1)])
def test_requests_run_ahead_within_their_bound(most_gb, count, serve, train, monkeypatch):
    """When the first step ends, three steps of three sequences are to come."""
    ahead = []
    get = features.ServerFeatures.get

    def watched(self, wanted):
        traces = get(self, wanted)
        ahead.extend(len(window.started) for window in self.windows[:1])
        return traces

    monkeypatch.setattr(features.ServerFeatures, "get", watched)
    train(serve("vllm"), "--cache-gb", most_gb)
    assert ahead[1] == count
    assert ahead[-1] == 0  # nothing is asked for past the last step


def assert_equal_runs(ours, expected):
    assert lines(ours, "loss") == lines(expected, "loss")
    key = "validation_acceptance_length"
    assert lines(ours, key) == lines(expected, key)
    drafts = [load_file(run / "draft/model.safetensors") for run in (ours, expected)]
    torch.testing.assert_close(*drafts, atol=0, rtol=0)


@pytest.mark.parametrize("engine", IDS)
def test_passing_faults_are_retried(engine, serve, train, in_process, tmp_path):
    server = serve(engine)
    faults = {3: 503, 12: DROP, 16: GARBLE, 20: ABORT, 25: 429}
    server.fault = lambda body: faults.get(len(server.requests))
    assert "Retrying" in train(server).err
    assert_same_losses(tmp_path / "run", in_process)
    assert not list(tmp_path.glob("states/*"))


@pytest.mark.parametrize("engine", IDS)
def test_a_reply_that_is_not_finite_is_asked_for_again(engine, serve, train, in_process, tmp_path):
    server = serve(engine)
    forward = server.forward

    def overflowing(ids):
        states, scores = forward(ids)
        if len(server.requests) in (4, 15):
            states[1, :, 0] = math.nan
        return states, scores

    server.forward = overflowing
    assert "not finite" in train(server).err
    assert_same_losses(tmp_path / "run", in_process)


def test_a_vllm_that_comes_back_with_other_layers_stops_the_run(serve, train, tmp_path):
    name = Path(vllm.FOLDER).name
    server = serve("vllm", [1, 3, 4], folder=f"{name}1-3-4")
    other = tmp_path / f"{name}2-3-4"
    other.mkdir()

    def restart(body):
        if len(server.requests) == 15:
            server.ids = [2, 3, 4]
            server.folder = server.named_folder = other

    server.fault = restart
    assert "other layers than at the start" in train(server, status=1).err


def fail_on(server, sample, fault):
    """From the sample's first request that is a training step's or a validation's."""

    def decide(body):
        is_sample = body["prompt"][: sample.start] == sample.prompt
        if is_sample and server.is_training:
            return fault

    server.fault = decide


@pytest.fixture
def whole_run(serve, train, tmp_path, monkeypatch):
    """A server, and the run that it gives if it never fails."""
    server = serve("vllm")
    train(server)
    server.is_training = False
    ahead = features.ServerFeatures.ahead

    def begin(*arguments):
        server.is_training = True
        return ahead(*arguments)

    monkeypatch.setattr(features.ServerFeatures, "ahead", begin)
    return server, (tmp_path / "run").rename(tmp_path / "whole")


def sample_of_step(prepared, step, place=2):
    return Shares([Domain.open(prepared)], None, True, []).mixture().at(0, 3 * step + place)


@pytest.mark.parametrize("fault", [DROP, STALL, 400])
def test_a_server_that_fails_costs_no_finished_step(
    fault, whole_run, train, prepared, tmp_path, monkeypatch
):
    server, whole = whole_run
    fail_on(server, sample_of_step(prepared, 3), fault)
    if fault == STALL:
        ask = vllm.VllmCapture.ask

        def impatient(self, prompt):
            """Only with the request that stalls, so that a slow machine fails no other."""
            if server.fault({"prompt": prompt.ids}):
                self.server.send("v1/completions", {"prompt": prompt.ids}, 0.05)
            return ask(self, prompt)

        monkeypatch.setattr(vllm.VllmCapture, "ask", impatient)
    shown = train(server, status=1).err
    assert "Saved step 3." in shown
    assert len(shown.splitlines()[-1]) < 200

    server.fault = lambda body: None
    assert "Continuing from step 3." in train(server).err
    assert_equal_runs(tmp_path / "run", whole)
    assert not list(tmp_path.glob("states/*"))


def test_a_validation_that_the_server_fails_is_made_up_for(whole_run, train, prepared, tmp_path):
    server, whole = whole_run
    fail_on(server, tiny.stored_samples(prepared, held_out=True)[0], 500)
    assert "Saved step 2." in train(server, status=1).err
    train(server, status=1)
    server.fault = lambda body: None
    train(server)
    assert_equal_runs(tmp_path / "run", whole)


def test_a_stop_does_not_wait_for_a_stalled_server(
    whole_run, train, prepared, tmp_path, monkeypatch
):
    monkeypatch.setattr(features, "PATIENT_SECONDS", 0.05)
    server, whole = whole_run
    stalled = sample_of_step(prepared, 1)
    fail_on(server, stalled, STALL)
    get = features.ServerFeatures.get

    def stopped(self, wanted):
        if server.is_training and any(each.prompt == stalled.prompt for each, _ in wanted):
            os.kill(os.getpid(), signal.SIGTERM)
        return get(self, wanted)

    with monkeypatch.context() as patch:
        patch.setattr(features.ServerFeatures, "get", stopped)
        shown = train(server, status=1).err
    assert "Saved step 1." in shown
    assert "Interrupted" in shown
    server.fault = lambda body: None
    train(server)
    assert_equal_runs(tmp_path / "run", whole)
    assert not list(tmp_path.glob("states/*"))


@pytest.mark.slow
def test_all_ranks_save_when_one_loses_the_server(serve, train, prepared, tmp_path):
    server = serve("vllm")
    train(server, "--precision", "fp32")
    flags = "train", "--data", prepared, "--out", tmp_path / "two", *RECIPE, *server.flags
    flags += "--micro-batch", 1, "--precision", "fp32"
    # Calibration and the dry run ask for some answers too, so take one that only the last step has.
    asked = [body["prompt"] for body in server.requests]
    last_step = [sample_of_step(prepared, 3, place).prompt for place in range(3)]
    late = next(p for p in last_step if sum(each[: len(p)] == p for each in asked) == 1)
    server.fault = lambda body: 400 if body["prompt"][: len(late)] == late else None
    with started("fsdp2", flags) as job:
        assert job.wait() != 0
        assert "Saved step 3." in job.err, job.err
    server.fault = lambda body: None
    launch("fsdp2", *flags)
    assert_same_training(tmp_path / "two", tmp_path / "run")
    assert not list(tmp_path.glob("states/*"))


@pytest.mark.skipif(not SGLANG_TYPES.exists(), reason="install.sh --dev installs SGLang")
def test_sglangs_own_contract_takes_our_requests(serve, train):
    server = serve("sglang")
    train(server)
    contract = runpy.run_path(str(SGLANG_TYPES))["GenerateRequest"]
    for body in server.requests:
        assert contract.from_json_value(body).to_json_value().keys() >= body.keys()


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_only_its_own_head_explains_a_models_log_probabilities(softcap):
    generator = torch.Generator().manual_seed(0)
    own, other = torch.randn(2, 4000, 64, generator=generator)
    logits = own @ torch.randn(64, generator=generator) / 4
    if softcap:
        logits = (logits / softcap).tanh() * softcap
    values, ids = logits.bfloat16().float().log_softmax(dim=-1).topk(128)
    assert sglang.unexplained(values, own[ids], softcap) < sglang.MOST_UNEXPLAINED
    assert sglang.unexplained(values, other[ids], softcap) > 2 * sglang.MOST_UNEXPLAINED
