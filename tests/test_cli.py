import json
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib import metadata

import pytest

from blockdraft import Speculator
from blockdraft.cli import main, parse
from blockdraft.config import GenerateSettings, RunSettings, TrainSettings, flag
from blockdraft.usage import COMMANDS, POSITIONAL, fields_of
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
    "eval --draft {target} --prompts {prompts}": "Name a DFlash or DSpark checkpoint",
    "eval --draft {draft} --prompts {prompts} --target other": "made for another target",
    "eval --draft {draft} --prompts {prompts} --group-by team": "No record has the field team",
    "eval --draft {draft} --prompts {prompts} --estimate": "--prompts has none",
    "eval --draft {draft} --prompts {prompts} --html typo.yaml": "is not an earlier report",
    "eval --draft {draft} --prompts {prompts} --limit 2 --sample 2": "Give only one",
    "compare --draft {draft} --prompts {prompts}": "Give --against",
    "compare --draft {draft} --against ./no --prompts {prompts}": "Give --against",
    "compare --draft {draft} --against {draft} --prompts {prompts} --estimate": "has none",
    "forecast --data {prompts}": "Give --target and --data",
    "forecast --target {target} --data missing.jsonl": "does not exist",
    "forecast --target {target} --data {prompts} --json typo.yaml": "not an earlier forecast",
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


@pytest.mark.parametrize("name", ["--minutes", "--cache-gb", "--learning-rate"])
def test_a_number_that_would_overflow_is_refused(name, cli):
    assert f"{name} must be at most" in cli("run", name, "1e308", status=2).err


def test_a_second_draft_does_not_silently_replace_the_first(cli):
    assert "--draft is given 2 times" in cli("eval", "--draft", "a", "--draft=b", status=2).err


def test_any_other_flag_takes_its_last_value_and_says_so(capsys):
    options = parse("train", ["--data", "a", "--steps", "5", "--data", "b", "c", "--steps", "5"])
    assert options[RunSettings].data == ["b", "c"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "--data is given 2 times, so only b c counts" in warning


@pytest.mark.parametrize("last", [["--max-new-tokens", "3"], ["--max-new-tokens=3"]])
def test_a_prompt_is_no_part_of_the_value_before_it(last, capsys):
    parse("generate", ["--draft", "a", "--max-new-tokens", "3", *last, "hello"])
    assert not capsys.readouterr().err
    parse("generate", ["--draft", "a", "--max-new-tokens", "4", *last, "hello"])
    assert "so only 3 counts" in capsys.readouterr().err


def test_a_preview_spells_out_half_an_emoji(cli, tmp_path):
    (tmp_path / "a.jsonl").write_text(r'{"prompt": "Half \ud83d"}')
    assert r"Half \ud83d" in cli("inspect", tmp_path / "a.jsonl").out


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


@pytest.fixture
def help_of(capsys):
    def show(*command):
        with suppress(SystemExit):
            main([*command, "--help"])
        return capsys.readouterr().out

    return show


def entries_of(text):
    """Each flag's help on one line, by flag."""
    found = re.findall(r"^  (--[\w-]+)(.*(?:\n {6}.*)+)", text, re.MULTILINE)
    return {name: " ".join(rest.split()) for name, rest in found}


@pytest.mark.parametrize("command", [(), *((name,) for name in COMMANDS)])
def test_help_ends_with_examples_that_parse(command, help_of):
    examples = help_of(*command).split("\nExample:\n")[1].splitlines()
    assert examples
    for example in examples:
        program, name, *arguments = shlex.split(example)
        assert program == "blockdraft"
        assert command in ((), (name,))
        assert parse(name, arguments).groups


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_each_flag_once_with_a_default_and_no_type_noise(command, help_of):
    text = help_of(command)
    names = [name for name in fields_of(command) if name not in POSITIONAL]
    listed = re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)
    assert sorted(listed) == sorted(["--config", *map(flag, names)])
    entries = entries_of(text)
    for name in names:
        assert re.search(r"\(default: .+\)$|\(required\)$|no effect", entries[flag(name)]), name
    assert not re.search(r"null|None|Optional|type:", text)


@pytest.mark.parametrize(
    ("command", "name", "expected"),
    [
        ("run", "--minutes", "(default: 15)"),
        ("train", "--minutes", "(default: no limit)"),
        ("train", "--block-size", "(default: 8 on a CPU, 16 on a GPU)"),
        ("run", "--target", "(default: HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("eval", "--target", "(default: the one that the draft names)"),
        ("prepare", "--data", "(required)"),
        ("prepare", "--max-new-tokens", "(default: 128 on a CPU, 1024 on a GPU)"),
        ("generate", "--max-new-tokens", "(default: 128)"),
        ("check", "--limit", "(default: 8)"),
        ("export", "--format", "{vllm,sglang,speculators,gguf,fp8,nvfp4}"),
        ("train", "--track", "{wandb,tensorboard} ..."),
    ],
)
def test_help_gives_the_commands_own_defaults_and_choices(command, name, expected, help_of):
    assert expected in entries_of(help_of(command))[name]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_rewords_only_settings_that_it_takes(name):
    command = COMMANDS[name]
    assert {*command.defaults, *command.texts} <= set(fields_of(name))


def test_each_link_of_the_settings_page_has_one_heading(repository):
    page = (repository / "docs/settings.md").read_text()
    headings = re.findall(r"^#+ (.+)", page, re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    assert len(set(anchors)) == len(anchors)
    assert set(COMMANDS) <= set(re.findall(r"\]\(#(.+?)\)", page)) <= set(anchors)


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
