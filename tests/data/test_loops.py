from hypothesis import given
from hypothesis import strategies as st

from blockdraft.data.loops import LoopStop, loops
from tests import tiny


def ended(tokens):
    stop = LoopStop()
    ends = (length for length in range(1, len(tokens) + 1) if stop(tokens[:length]))
    return tokens[: next(ends, None)]


@given(lead=st.integers(0, 60), period=st.integers(1, 30))
def test_a_loop_is_ended_early_and_still_counts_as_one(lead, period):
    answer = ended(tiny.ids(lead).tolist() + 400 * tiny.ids(period, 1).tolist())
    assert loops(answer)
    assert len(answer) <= lead + period + 30


def test_an_answer_that_repeats_a_passage_once_goes_on():
    text = tiny.ids(300).tolist()
    answer = text[:200] + text[20:60] + text[200:]
    assert ended(answer) == answer


def test_prepare_ends_the_answers_that_loop(cli, prompts, tmp_path):
    target = tiny.save_target(tmp_path / "target", initializer_range=0.02, eos_token_id=None)
    flags = "--data", prompts, "--max-prompts", 4, "--max-new-tokens", 300
    cli("prepare", "--target", target, *flags, "--out", tmp_path / "run")
    samples = list(tiny.stored_samples(tmp_path / "run"))
    assert samples
    assert all(loops(each.answer) and len(each.answer) < 300 and each.cut for each in samples)
