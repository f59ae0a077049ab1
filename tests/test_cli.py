import json
import subprocess
import sys
from importlib import metadata

import pytest

from blockdraft import Speculator
from blockdraft.cli import COMMANDS, parse
from blockdraft.config import GenerateSettings, RunSettings, TrainSettings
from tests import tiny

MISTAKES = {
    "run --data missing.jsonl": "'missing.jsonl' does not exist",
    "run --data empty --target {target}": "empty holds no records or source code",
    "run --data empty.jsonl --target {target}": "empty.jsonl holds no records",
    "run --data {prompts} --target ./missing": "./missing is not a folder",
    "run --data {prompts} --target empty": "empty has no config.json",
    "run --data {prompts} --target {target} --out empty.jsonl": "Cannot write to empty.jsonl",
    "run --data {prompts} --target {target} --answers keep": "no answers to keep",
    "run --data {prompts} --target {target} --target-layer-ids 9": "between 0 and 3",
    "run --config typo.yaml": "typo.yaml has the unknown key minuts. Did you mean minutes?",
    "run --config broken.yaml": "broken.yaml line 2 is not valid YAML",
    "run --config wrong.yaml": "wrong.yaml: ",
    "run --config missing.yaml": "Cannot read missing.yaml",
    "run --minutes 0": "--minutes must be above 0",
    "run --minutes nan": "minutes",
    "run --track comet": "track",
    "run --data {prompts} --target {target} --shard-target": "needs several processes",
    "run --speed 3": "--speed",
    "prepare --data {prompts}": "Give --target and --data",
    "train": "Run `blockdraft prepare` first",
    "eval --draft {draft}": "Give --draft and --prompts",
    "eval --draft {draft} --prompts {prompts} {prompts}": "Two sets of prompts are named counting",
    "eval --draft {draft} --prompts {prompts} --json empty": "Cannot write to empty",
    "eval --draft {target} --prompts {prompts}": "Name a DFlash checkpoint",
    "eval --draft {draft} --prompts {prompts} --target other": "made for another target",
    "eval --draft {draft} --prompts {prompts} --group-by team": "No record has the field team",
    "eval --draft {draft} --prompts {prompts} --estimate": "--prompts has none",
    "eval --draft {draft} --prompts {prompts} --html typo.yaml": "is not an earlier report",
    "check --draft {draft}": "Give --draft and --prompts",
    "report empty": "report.json does not exist",
    "report {draft}/config.json": "holds no eval results",
    "generate Hi": "Name the model with --target",
    "distill": "Name one of these commands",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_bad_input_gets_one_short_message_before_any_work(
    command, cli, trained, target_folder, prompts, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    files = {"typo.yaml": "minuts: 3", "broken.yaml": "a: 1\nb: c: d", "wrong.yaml": "steps: many"}
    for name, text in {**files, "empty.jsonl": ""}.items():
        (tmp_path / name).write_text(text)
    tiny.save_target(tmp_path / "other", seed=1)
    paths = {"target": target_folder, "prompts": prompts, "draft": trained / "draft"}
    shown = cli(*(word.format(**paths) for word in command.split()), status=2)
    message = shown.err.splitlines()[-1]
    assert message.startswith("blockdraft: ")
    assert MISTAKES[command] in message
    assert not shown.out
    assert not list(tmp_path.rglob("*.arrow"))


def test_flags_override_the_config_file(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("steps: 5\nlearning-rate: 1e-3\ndata: one\ntemperature: 1", encoding="utf-16")
    options = parse("train", ["--steps", "7", "--config", str(path)])
    assert (options[TrainSettings].steps, options[TrainSettings].learning_rate) == (7, 1e-3)
    assert options[RunSettings].data == ["one"]


def test_every_recipe_parses(repository):
    recipes = list(repository.glob("configs/*.yaml"))
    assert recipes
    assert all(parse("run", ["--config", str(path)])[RunSettings].out for path in recipes)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_does_not_import_torch(command):
    arguments = sys.executable, "-X", "importtime", "-m", "blockdraft", command, "--help"
    shown = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "--config" in shown.stdout
    assert " torch\n" not in shown.stderr


def test_version_is_the_packages_and_does_not_import_torch():
    arguments = sys.executable, "-X", "importtime", "-m", "blockdraft", "--version"
    shown = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert shown.stdout == f"blockdraft {metadata.version('blockdraft')}\n"
    assert " torch\n" not in shown.stderr


def test_generate_streams_the_text_of_the_python_api(cli, trained):
    flags = "--temperature", 0.7, "--top-p", 0.9, "--seed", 3, "--max-new-tokens", 40
    shown = cli("generate", "--draft", trained / "draft", *flags, "Count to 2")
    speculator = Speculator.from_pretrained(trained / "draft")
    assert shown.out == speculator.generate(["Count to 2"], 40, 0.7, 0.9, seed=3)[0].text + "\n"


def test_stop_flags_repeat_and_override_the_file(tmp_path):
    config = tmp_path / "stops.yaml"
    config.write_text("stop: [a, b]")
    for flags, stops in (([], ["a", "b"]), (["--stop", "1", "--stop", "null"], ["1", "null"])):
        settings = parse("generate", ["--config", str(config), *flags, "Hi"])[GenerateSettings]
        assert (settings.stop, settings.prompt) == (stops, "Hi")


def test_inspect_shows_what_trains_and_keeps_text_as_text(cli, target_folder, tmp_path):
    record = tiny.chat("[bold]Hi\x1b[2J", "Hello")
    path = tiny.write_jsonl(tmp_path / "log.jsonl", [record])
    assert json.loads(cli("inspect", path, "--json").out) == record
    shown = cli("inspect", path, "--target", target_folder).out
    assert "[bold]Hi\\x1b[2J<|end|>" in shown
    assert "trains with --answers keep, 6 tokens\nHello<|end|>" in shown
