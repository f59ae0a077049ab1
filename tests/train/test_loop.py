import json
import shutil

from safetensors.torch import load_file

from tests import tiny


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_the_draft_is_that_of_the_best_validation_and_few_checkpoints_stay(cli, tmp_path):
    """At so high a rate, acceptance goes up and down."""
    target, out = tiny.save_target(tmp_path / "target", tie_word_embeddings=True), tmp_path / "run"
    turns = [tiny.chat(f"Say {n}", "ab" * 8) for n in range(40)]
    data = tiny.write_jsonl(tmp_path / "a.jsonl", turns)
    cli("prepare", "--target", target, "--data", data, "--answers", "keep", "--out", out)
    drafts = {}
    for steps in range(6, 61, 6):
        cli("train", "--out", out, "--learning-rate", 0.1, "--steps", steps, "--global-batch", 1)
        drafts[steps] = (out / "draft/model.safetensors").read_bytes()
    lengths = {line["step"]: line.get("validation_acceptance_length") for line in metrics(out)}
    kept, best = [], lengths[6]
    for steps in list(drafts)[1:]:
        kept.append(lengths[steps] >= 0.98 * best)  # each is a last step
        best = lengths[steps] if kept[-1] else best
    assert kept == [drafts[s] != drafts[s - 6] for s in list(drafts)[1:]]
    assert set(kept) == {True, False}
    assert sorted(int(path.stem[5:]) for path in out.glob("checkpoints/*")) == [48, 54, 60]


def test_a_step_that_is_not_finite_is_skipped_and_training_goes_on(cli, prepared, tmp_path):
    run = shutil.copytree(prepared, tmp_path / "run")
    tiny.poison(sorted(run.glob("features/*"))[:3])
    assert "is skipped" in cli("train", "--out", run, "--steps", 22, "--global-batch", 1).err
    assert 1 <= [line["loss"] for line in metrics(run)].count(None) <= 3
    (saved,) = run.glob("checkpoints/*")
    assert all(tensor.isfinite().all() for tensor in load_file(saved).values())


def test_steps_that_stay_not_finite_stop_with_a_diagnosis(cli, prepared, tmp_path):
    run = shutil.copytree(prepared, tmp_path / "run")
    tiny.poison(run.glob("features/*"))
    shown = cli("train", "--out", run, "--steps", 50, status=2)
    assert "The last 10 steps were not finite. The target's own features or logits" in shown.err


def test_a_rate_that_blows_up_is_diagnosed(cli, prepared, tmp_path):
    flags = "--data", prepared, "--out", tmp_path, "--steps", 50, "--learning-rate", 1e20
    assert "lower --learning-rate" in cli("train", *flags, status=2).err
