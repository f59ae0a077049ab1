"""`--corpus`: n-gram lookup in a run's training answers."""

import json
import shutil
from dataclasses import replace

import pytest

from blockdraft import InputError, Speculator
from blockdraft.data.shards import Manifest
from blockdraft.formats.dflash import Origin
from blockdraft.inference.costs import CostTable
from blockdraft.run import corpus
from blockdraft.run.corpus import read_corpus
from tests import tiny


def knows(ngrams, sample):
    """Whether the corpus goes on with the repeated letter of an answer of `two_domains`."""
    letter = sample.answer[1]
    return ngrams.successors(ngrams.ending([letter, letter])).get(letter, 0) > 0.3


def passes(results):
    return sum(len(result.produced) for result in results)


@pytest.fixture(scope="module")
def seen_prompts(prepared):
    return [sample.prompt for sample in tiny.stored_samples(prepared)]


@pytest.fixture
def no_loading(monkeypatch):
    def load_target(*arguments):
        pytest.fail("The target was loaded.")

    monkeypatch.setattr("blockdraft.inference.models.load_target", load_target)


@pytest.fixture
def two_domains(cli, target_folder, tmp_path):
    """Each answer repeats a letter of its own."""
    sources = []
    for name, letters in (("lower", "abcdef"), ("upper", "ABCDEF")):
        records = [tiny.chat(f"{name} {letter}", f"<{letter * 5}>") for letter in letters]
        sources.append(tiny.write_jsonl(tmp_path / f"{name}.jsonl", records))
    flags = "--target", target_folder, "--answers", "keep", "--mix", 1, 1
    cli("prepare", "--data", *sources, *flags, "--out", tmp_path / "run")
    return tmp_path / "run", tmp_path / "run/source-2"


def test_it_holds_the_training_answers_of_all_domains_and_no_held_out_one(two_domains):
    ngrams = read_corpus(str(two_domains[0])).ngrams
    for folder in two_domains:
        assert [knows(ngrams, each) for each in tiny.stored_samples(folder)] == [True] * 5
        assert [knows(ngrams, each) for each in tiny.stored_samples(folder, True)] == [False]


def test_past_its_limit_it_takes_the_domains_in_turns_and_says_so(two_domains, monkeypatch, capsys):
    first = tiny.stored_samples(two_domains[0])[0]
    monkeypatch.setattr(corpus, "MOST_TOKENS", 4 * (len(first.answer) + corpus.LONGEST_MATCH))
    ngrams = read_corpus(str(two_domains[0])).ngrams
    assert "uses 4 of the 10 answers" in capsys.readouterr().err
    for folder in two_domains:
        assert sum(knows(ngrams, each) for each in tiny.stored_samples(folder)) == 2


def test_a_run_that_trained_on_another_runs_data_gives_those_answers(cli, prepared, tmp_path):
    cli("train", "--data", prepared, "--steps", 1, "--out", tmp_path)
    answers = [sample.answer for sample in tiny.stored_samples(prepared)]
    assert read_corpus(str(tmp_path)).ngrams.answer_tokens == sum(map(len, answers))


@pytest.mark.parametrize("has_draft", [False, True])
@pytest.mark.parametrize("temperature", [0.0, 0.3])
def test_a_corpus_saves_passes_and_changes_no_token(
    has_draft, temperature, trained, target_folder, seen_prompts
):
    draft = trained / "draft" if has_draft else None
    options = {"temperature": temperature, "seed": 1, "tree_nodes": 12}
    without = Speculator.from_pretrained(draft, target_folder).generate(seen_prompts, 16, **options)
    ours = Speculator.from_pretrained(draft, corpus=trained).generate(seen_prompts, 16, **options)
    assert [each.tokens for each in ours] == [each.tokens for each in without]
    assert passes(ours) < passes(without)


@pytest.mark.parametrize("verify", ["coupled", "rejection"])
def test_with_no_draft_it_speculates_at_the_adaptive_width(
    verify, prepared, target_folder, seen_prompts, monkeypatch
):
    costs = CostTable((1, 64), (1.0, 2.0), 0.0, 1)
    monkeypatch.setattr("blockdraft.inference.models.measure_costs", lambda *arguments: costs)
    options = {"temperature": 0.1, "seed": 1, "verify": verify}
    plain = Speculator.from_pretrained(None, target_folder).generate(seen_prompts, 16, **options)
    ours = Speculator.from_pretrained(None, corpus=prepared).generate(seen_prompts, 16, **options)
    assert [each.tokens for each in ours] == [each.tokens for each in plain]
    assert {count for each in plain for count in each.produced} == {1}
    assert passes(ours) < 0.7 * passes(plain)


def test_generate_takes_its_target_from_the_corpus(cli, prepared, target_folder):
    flags = "--max-new-tokens", 16, "Count to 3!!!"
    plain = cli("generate", "--target", target_folder, *flags)
    assert cli("generate", "--corpus", prepared, *flags).out == plain.out


def test_eval_uses_it_for_the_tuned_figures_alone_and_stores_only_its_size(
    cli, trained, prompts, tmp_path
):
    def measured(*more):
        flags = "--prompts", prompts, "--limit", 3, "--max-new-tokens", 16, "--tree-nodes", 12
        cli("eval", "--draft", trained / "draft", *flags, *more, "--json", tmp_path / "out.json")
        return json.loads((tmp_path / "out.json").read_text())

    without = measured()
    ours = measured("--corpus", trained)
    before = without["domains"]["counting"]
    after = ours["domains"]["counting"]
    assert after["acceptance_length"] == before["acceptance_length"]
    assert after["tuned"]["acceptance_length"] > before["tuned"]["acceptance_length"]
    assert after["tuned"]["differences"] == []
    size = sum(len(sample.answer) for sample in tiny.stored_samples(trained))
    assert ours["settings"] == without["settings"] | {"corpus_tokens": size}


def test_check_passes_with_it_and_leaves_no_trace_in_the_run(cli, trained):
    def files(folder):
        found = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder): path.read_bytes() for path in found}

    before = files(trained)
    cli("check", "--run", trained, "--corpus", trained, "--max-new-tokens", 8, "--tree-nodes", 6)
    assert files(trained) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["generate", "--chain", "Hi"], "--chain uses no n-gram lookup"),
        (["generate", "--temperature", 1, "--verify", "rejection", "Hi"], "Add --tree-nodes"),
        (["eval", "--engine", "vllm"], "--engine vllm verifies only"),
    ],
)
def test_it_is_refused_where_it_would_do_nothing(flags, message, cli, trained, no_loading):
    source = ["--run", trained] if flags[0] == "eval" else ["--draft", trained / "draft"]
    error = cli(*flags, *source, "--corpus", trained, status=2).err
    assert message in error
    assert "--corpus" in error


@pytest.mark.parametrize("name", ["missing", "draft", "run.json"])
def test_what_is_no_prepared_run_is_refused(name, trained, no_loading):
    with pytest.raises(InputError, match=f"{name} holds no prepared data. Give --corpus"):
        Speculator.from_pretrained(trained / "draft", corpus=trained / name)


@pytest.mark.parametrize("changes", [{"seed": 1}, {"vocab_size": 200, "eos_token_id": 0}])
def test_a_run_of_another_target_is_refused(changes, prepared, tmp_path, no_loading):
    with pytest.raises(InputError, match=r"prepared with other weights.*Give --corpus"):
        Speculator.from_pretrained(None, tiny.save_target(tmp_path, **changes), corpus=prepared)


def test_a_target_is_known_by_its_weights_and_not_by_its_name(prepared, target_folder, tmp_path):
    moved = shutil.copytree(target_folder, tmp_path / "moved")
    assert Speculator.from_pretrained(None, moved, corpus=prepared)

    run = shutil.copytree(prepared / "data", tmp_path / "run/data").parent
    manifest = Manifest.load(run / "data")
    other = tiny.save_target(tmp_path / "other", seed=1)
    manifest.origin = Origin(replace(manifest.origin.target, name=str(other.resolve())))
    manifest.save(run / "data")
    with pytest.raises(InputError, match="prepared with other weights"):
        Speculator.from_pretrained(None, corpus=run)
