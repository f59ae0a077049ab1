"""`serve --learn` in real processes, from an empty folder to one that other commands use."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from blockdraft.config import FeatureSettings
from blockdraft.data.domains import Domain
from blockdraft.data.features import Features
from blockdraft.formats.card import Card
from blockdraft.run.folder import RunFolder
from blockdraft.target.loading import load_target
from tests import tiny
from tests.serve.process import serving, wait_until

pytestmark = pytest.mark.slow

REQUESTS = 112
TOKENS = 96
PROBES = [{"temperature": 0}, {"temperature": 0.9, "top_p": 0.9, "seed": 7}]


def slowly(read):
    """For `wait_until`, whose quick polls would take the learner's time."""

    def read_later():
        time.sleep(0.2)
        return read()

    return read_later


def answer(server, number, **options):
    messages = [{"role": "user", "content": f"Count to {number}"}]
    options = {"temperature": 0, "max_tokens": TOKENS} | options
    reply = server.client.chat.completions.create(model=server.model, messages=messages, **options)
    return reply.choices[0].message.content


def answer_all(server, numbers):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda number: answer(server, number), numbers))


def probe(server):
    return [answer(server, number, **options) for number in (1, 2, 3) for options in PROBES]


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Its answers never end, so that each earns steps."""
    return tiny.save_target(tmp_path_factory.mktemp("endless"), eos_token_id=None)


@pytest.fixture(scope="module")
def learned(tmp_path_factory, endless):
    """A server starts with no draft, is killed as it trains, and another goes on to the end."""
    folder = tmp_path_factory.mktemp("learned") / "run"
    found = SimpleNamespace(folder=folder, run=RunFolder(folder))
    # A random target's draft ties with lookup in a narrow tree, and clearly wins in a wide one.
    with serving("--target", endless, "--learn", folder, "--tree-nodes", 24) as server:
        found.before = probe(server)
        answer_all(server, range(REQUESTS))
        wait_until(slowly(lambda: server.metric("learn_swaps_total")))
        found.after_swap = probe(server)
        found.killed_step = server.metric("learn_step")
        found.stored = server.metric("learn_answers")
        found.was_working = server.metric("learn_working")
        server.job.process.kill()
        found.first_log = server.job.err

    with serving("--learn", folder) as server:
        found.resumed_step = server.metric("learn_draft_step")
        found.resumed_answers = server.metric("learn_answers")
        found.after_restart = probe(server)
        wait_until(slowly(lambda: not server.metric("learn_working")))
        found.last_step = server.metric("learn_step")
        found.is_running = server.metric("learn_running")
        found.status = server.stop()
        found.log = server.job.err
    return found


def test_a_swap_of_weights_changes_no_answer(learned):
    assert "goes live" in learned.first_log
    assert len(set(learned.before)) == len(learned.before)
    assert learned.after_swap == learned.before
    assert learned.after_restart == learned.before


def test_a_killed_server_resumes_with_its_answers_and_its_draft(learned):
    assert learned.was_working
    assert learned.resumed_answers == learned.stored > 0.9 * REQUESTS
    assert 0 < learned.resumed_step <= learned.killed_step < learned.last_step
    assert learned.is_running
    assert "Warning" not in learned.log


def test_sigterm_saves_the_step_that_was_reached(learned):
    assert learned.status == 0
    assert learned.run.last_checkpoint().state.step == learned.last_step
    steps = [json.loads(line)["step"] for line in learned.run.metrics.read_text().splitlines()]
    assert steps == sorted(set(steps)) != []


def test_the_log_holds_no_prompt_and_only_its_owner_reads_the_folder(learned):
    assert "Count to" not in learned.first_log + learned.log
    assert learned.folder.stat().st_mode & 0o077 == 0


def test_stored_features_and_logits_are_those_of_transformers(learned, endless):
    model = AutoModelForCausalLM.from_pretrained(endless)
    taps = learned.run.last_checkpoint().state.setup.config.target_layer_ids
    target = load_target(str(endless), "auto")
    features = Features(target, taps, [learned.run.features], FeatureSettings())
    for sample in list(Domain.open(learned.folder).samples())[::16]:
        assert features.find(sample)
        positions = torch.arange(sample.start - 1, len(sample.ids) - 1)
        (trace,) = features.get([(sample, positions)])
        with torch.no_grad():
            output = model(sample.ids[None, :-1], output_hidden_states=True)
        expected = torch.cat([output.hidden_states[tap + 1][0] for tap in taps], dim=-1)
        torch.testing.assert_close(trace.features.float(), expected, rtol=0.01, atol=0.01)
        best = output.logits[0, positions].topk(8).values
        torch.testing.assert_close(trace.top_logits, best, rtol=1e-3, atol=1e-3)


def test_the_draft_has_seen_no_held_out_prompt(learned):
    domain = Domain.open(learned.folder)
    seen = Card.read(str(learned.run.draft)).seen
    held_out = {sample.fingerprint for sample in domain.samples(held_out=True)}
    assert held_out and not held_out & seen
    assert seen == {sample.fingerprint for sample in domain.samples()}


def test_eval_report_export_and_train_take_the_folder(learned, cli, tmp_path):
    folder = shutil.copytree(learned.folder, tmp_path / "run")
    flags = "--limit", 3, "--max-new-tokens", 16, "--timed", 0, "--corpus", folder
    cli("eval", "--run", folder, *flags, "--json", tmp_path / "eval.json")
    results = json.loads((tmp_path / "eval.json").read_text())
    assert results["domains"]["held_out"]["prompts"] == 3
    assert results["domains"]["held_out"]["seen_prompts"] == 0

    cli("report", folder, "--html", tmp_path / "page.html")
    assert "held_out" in (tmp_path / "page.html").read_text()
    cli("export", "--draft", folder / "draft", "--format", "vllm", "--out", tmp_path / "vllm")
    assert (tmp_path / "vllm" / "model.safetensors").exists()
    cli("train", "--out", folder, "--steps", int(learned.last_step) + 2)
    assert RunFolder(folder).last_checkpoint().state.step == learned.last_step + 2


def test_weights_that_do_not_beat_the_draft_in_service_stay_out(learned, tmp_path):
    """A tree of one node holds no guess, so all weights tie."""
    folder = tmp_path / "run"
    with serving("--draft", learned.run.draft, "--learn", folder, "--tree-nodes", 1) as server:
        answer_all(server, range(48))
        wait_until(lambda: "stays out of service" in server.job.err)
        assert server.metric("learn_swaps_total") == 0
        assert server.stop() == 0
    assert not (folder / "draft").exists()
    assert RunFolder(folder).last_checkpoint().state.setup.init == str(learned.run.draft)


def test_it_refuses_a_folder_of_other_work_and_leaves_it_alone(cli, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    error = cli("serve", "--port", 0, "--learn", folder, status=2).err
    assert "Give --learn a new folder" in error
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_refuses_another_target_another_draft_and_a_second_job(cli, learned, trained, tmp_path):
    flags = "serve", "--port", 0, "--learn", learned.folder
    other = tiny.save_target(tmp_path / "other", initializer_range=0.2)
    assert "other weights" in cli(*flags, "--target", other, status=2).err
    assert "Remove --draft" in cli(*flags, "--draft", trained / "draft", status=2).err
    with learned.run.lock():
        assert "choose another --learn" in cli(*flags, status=2).err
