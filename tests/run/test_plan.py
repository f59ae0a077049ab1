"""Who decides a setting. `resolve` is pure, so none of this touches a file or a device."""

from dataclasses import replace
from pathlib import Path

import pytest

from blockdraft import InputError
from blockdraft.budget import Goal
from blockdraft.cli import parse
from blockdraft.config import CPU_DEFAULTS, GPU_DEFAULTS, DraftSettings, RunSettings
from blockdraft.formats.dflash import Origin
from blockdraft.run.folder import RunFolder
from blockdraft.run.inputs import InitialDraft, Stored, TargetFacts
from blockdraft.run.plan import Flags, resolve
from blockdraft.target.chat import Chat
from blockdraft.train.checkpoint import Checkpoint
from blockdraft.train.state import TrainState
from tests import tiny

FOLDER = RunFolder(Path("nowhere"))
TARGET = tiny.target()
FACTS = TargetFacts("tiny", TARGET.shape, 0, Chat(tiny.tokenizer()))


def plan(flags, state=None, init=None, on_gpu=False):
    options = parse("run", ["--data", "a", *flags.split()])
    settings = options[RunSettings]
    checkpoint = state and Checkpoint(FOLDER.checkpoints / "last", state)
    stored = Stored(FOLDER, checkpoint, DraftSettings(), {}, [None] * len(settings.data))
    return resolve(Flags(options, settings.data, settings.minutes), stored, init, FACTS, on_gpu)


@pytest.mark.parametrize(("on_gpu", "defaults"), [(False, CPU_DEFAULTS), (True, GPU_DEFAULTS)])
def test_the_hardware_decides_what_the_flags_leave_open(on_gpu, defaults):
    found = plan("--anchors 3", on_gpu=on_gpu)
    recipe = found.train.setup.recipe
    assert (recipe.anchors, recipe.global_batch) == (3, defaults.global_batch)
    assert found.config.block_size == defaults.block_size
    assert found.domains[0].prepare.max_new_tokens == defaults.max_new_tokens


def test_a_checkpoint_outranks_the_hardware_and_refuses_other_flags():
    setup = plan("--block-size 5").train.setup
    assert plan("", TrainState(setup), on_gpu=True).train.setup == setup
    with pytest.raises(InputError, match="block_size was 5, now 6"):
        plan("--block-size 6", TrainState(setup))


def test_the_initial_draft_gives_its_shape_and_template_unless_a_flag_does():
    origin = Origin(TARGET.identity, "its template", {"thinking": True})
    init = InitialDraft("first", tiny.config(TARGET, layers=3), origin)
    found = plan('--block-size 6 --template-kwargs {"thinking":false}', init=init)
    assert found.config == replace(init.config, block_size=6)
    assert found.train.setup.recipe.learning_rate == CPU_DEFAULTS.learning_rate / 2
    chat = found.domains[0].prepare.chat
    assert (chat.template, chat.variables) == ("its template", {"thinking": False})


def test_sources_are_pooled_unless_they_have_weights():
    (pooled,) = plan("b --max-prompts 8").domains
    assert (pooled.prepare.sources, pooled.prepare.goal.count) == (["a", "b"], 8)
    apart = plan("b --max-prompts 8 --mix 3 1").domains
    found = [(each.place, each.prepare.goal.count) for each in apart]
    assert found == [(FOLDER.path, 6), (FOLDER.path / "source-2", 2)]


@pytest.mark.parametrize(
    ("flags", "count"),
    [("", 70), ("--minutes 5", 70), ("--minutes 10", 70), ("--minutes 11", None), ("--steps 9", 9)],
)
def test_only_a_count_or_a_larger_budget_changes_a_settled_count(flags, count):
    state = TrainState(plan("").train.setup, goal=Goal(70, minutes=10))
    assert plan(flags, state).train.goal.count == count


def test_flags_set_the_width_of_the_draft():
    config = plan("--draft-heads 6 --draft-kv-heads 3 --draft-mlp-size 20").config
    assert (config.heads, config.kv_heads, config.mlp_size) == (6, 3, 20)
    assert plan("--draft-heads 3", on_gpu=True).config.kv_heads == 1
    with pytest.raises(InputError, match="--draft-kv-heads must divide the draft's 4 heads"):
        plan("--draft-kv-heads 3")


def test_adapting_leaves_out_what_would_make_a_draft_forget():
    init = InitialDraft("first", tiny.config(TARGET), None)
    recipe = plan("", init=init).train.setup.recipe
    assert (recipe.context_share, recipe.weight_decay, recipe.feature_loss) == (1, 0.05, 0)
    assert plan("--weight-decay 2", init=init).train.setup.recipe.weight_decay == 2


def test_only_a_new_draft_starts_with_recency_heads():
    init = InitialDraft("first", tiny.config(TARGET), None)
    assert plan("").train.setup.recipe.recency_share > 0
    assert plan("", init=init).train.setup.recipe.recency_share == 0
    with pytest.raises(InputError, match="--recency-share starts a new draft"):
        plan("--recency-share 0.5", init=init)
