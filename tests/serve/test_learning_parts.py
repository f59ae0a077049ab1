"""The learner's decisions, and their effect on the engine, without a server around them."""

import gc
import weakref
from dataclasses import replace

import pytest

from blockdraft.inference.corpus import Corpus, Text
from blockdraft.inference.models import Models
from blockdraft.inference.prefix_cache import PrefixCache
from blockdraft.inference.sequence import Request
from blockdraft.serve.learning import training as training_module
from blockdraft.serve.learning.assembly import open_training
from blockdraft.serve.learning.folder import hold_folder
from blockdraft.serve.learning.indexing import Indexer
from blockdraft.serve.learning.promotion import Replayed
from blockdraft.serve.learning.recorder import Recorder
from blockdraft.serve.live import LiveModels
from blockdraft.serve.scheduler import Scheduler
from tests import tiny
from tests.serve.process import wait_until


@pytest.fixture(scope="module")
def models(target_folder):
    return Models.load(None, str(target_folder))


def serve_into(training, models, seeds):
    recorder = Recorder(training.shards, training.features)
    engine = models.serving_engine(16, None, training.features.taps, nodes=1)
    for sequence in engine.generate(Request(tiny.ids(8, seed).tolist(), 12) for seed in seeds):
        recorder.record(sequence)
    recorder.close()


@pytest.mark.parametrize(
    ("passes", "wins"),
    [([9, 18, 29, 38], True), ([11, 22, 31, 42], False), ([4, 25, 26, 44], False)],
    ids=["better", "worse", "better by noise"],
)
def test_only_a_clear_gain_wins_a_trial(passes, wins):
    assert Replayed(200, passes).beats(Replayed(200, [10, 20, 30, 40])) == wins


def test_the_engine_guesses_with_the_corpus_and_the_draft_that_go_live(trained):
    with_draft = Models.load(str(trained / "draft"))
    sample = max(tiny.stored_samples(trained), key=lambda each: len(each.answer))
    taps = with_draft.draft.config.target_layer_ids

    def passes(scheduler):
        before = scheduler.metrics.registry.get_sample_value(counter)
        (generation,) = scheduler.submit([Request(sample.prompt, len(sample.answer))], lambda: None)
        wait_until(lambda: generation.progress.finish_reason)
        assert generation.tokens == sample.answer
        return scheduler.metrics.registry.get_sample_value(counter) - before

    counter = "blockdraft:spec_decode_num_drafts_total"
    corpus = Corpus([Text(sample.ids.numpy(), sample.start)])
    for change, source in (
        (LiveModels.use_corpus, corpus),
        (LiveModels.use_draft, with_draft.draft),
    ):
        live = LiveModels(replace(with_draft, draft=None), 1, PrefixCache(10**7), 8, taps)
        with Scheduler(live.engine(), 1) as scheduler:
            without = passes(scheduler)
            change(live, source, scheduler)
            assert passes(scheduler) < 0.7 * without


def test_the_corpus_lacks_held_out_answers_and_is_freed_at_once(models, tmp_path):
    with hold_folder(str(tmp_path), None, False) as folder:
        training = open_training(folder, models, "auto", None)
        serve_into(training, models, range(40))
    assert len(training.shards.samples(held_out=True))
    gc.disable()
    try:
        corpus = Indexer(training.shards, []).index()
        assert corpus.answer_tokens == sum(len(each.answer) for each in training.shards.samples())
        assert corpus.successors(corpus.ending([]))
        reference = weakref.ref(corpus)
        del corpus
        assert reference() is None
    finally:
        gc.enable()


def test_steps_that_were_not_taken_lapse_with_their_features(models, tmp_path, monkeypatch):
    monkeypatch.setattr(training_module, "EPOCHS", 192)  # so that a token earns a step
    with hold_folder(str(tmp_path), None, False) as folder:
        training = open_training(folder, models, "auto", 4e-4)
        serve_into(training, models, range(160))
        training.read_answers()
        at_hand = sum(len(each.answer) - 1 for each in training.samples)
        assert training.earned_steps == at_hand < 0.8 * training.shards.learnable_tokens

        training.state.step += training.earned_steps
        before = training.shards.learnable_tokens
        serve_into(training, models, range(160, 164))
        training.read_answers()
        assert training.earned_steps == training.shards.learnable_tokens - before > 0


def test_a_restart_keeps_the_budget_the_precision_and_the_first_draft(trained, tmp_path, cli):
    draft = str(trained / "draft")
    models = Models.load(draft)
    with hold_folder(str(tmp_path), draft, False) as folder:
        first = open_training(folder, models, "auto", 50)
        serve_into(first, models, range(30))
    with hold_folder(str(tmp_path), None, False) as folder:
        assert folder.draft == draft
        second = open_training(folder, models, "auto", None)
    assert second.features.most_bytes == first.features.most_bytes
    assert second.features.used_bytes == first.features.used_bytes > 0

    files = sorted(tmp_path.glob("features/*"))
    error = cli("serve", "--port", 0, "--learn", tmp_path, "--precision", "bf16", status=2).err
    assert "--precision fp32" in error
    assert sorted(tmp_path.glob("features/*")) == files
    assert "none has gone live" in cli("eval", "--run", tmp_path, status=2).err
    page = tmp_path / "page.html"
    assert "none has gone live" in cli("report", tmp_path, "--html", page, status=2).err
