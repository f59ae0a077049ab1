"""The released flags, config keys and Python API, as interface.json lists them."""

import inspect
import json
from dataclasses import asdict

import pytest

from blockdraft import InputError, Speculator
from blockdraft.cli import parse
from tests.release import commands, stored

INTERFACE = stored.read_json(stored.HERE / "interface.json")
COMMANDS = INTERFACE["commands"]
ALONE = ("emulate", "server", "batch_size")  # these exclude other settings, or yield to them


def settings(command, *arguments):
    """Each setting's values: one for each group that has it."""
    positionals = stored.leaves(COMMANDS[command]["positionals"]).values()
    found = {}
    for group in parse(command, [*positionals, *arguments]).groups.values():
        for name, value in asdict(group).items():
            found.setdefault(name, []).append(value)
    return found


def assert_holds(found, name, value):
    assert found[name] == [value] * len(found[name]), name


def as_arguments(name, value):
    flag = "--" + name.replace("_", "-")
    if value is True:
        return [flag]
    if isinstance(value, dict):
        return [flag, json.dumps(value)]
    if isinstance(value, list):
        return [flag, *map(str, value)]
    return [flag, str(value)]


def cases(command):
    """Sets of settings that use every value. Many go into one, since parsing is slow."""
    found = {}
    for name, flag in COMMANDS[command]["flags"].items():
        for number, value in enumerate(flag["values"]):
            case = name if name in ALONE else number
            found.setdefault(case, {})[name] = value
    return found.values()


@pytest.fixture(scope="module")
def speculator(released):
    return Speculator.from_pretrained(released / "finished/draft", precision="fp32")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_defaults_and_positional_arguments(command):
    found = settings(command)
    for name, flag in COMMANDS[command]["flags"].items():
        assert_holds(found, name, flag["default"])
    for name, value in COMMANDS[command]["positionals"].items():
        assert_holds(found, name, value)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_takes_its_released_values(command):
    for case in cases(command):
        arguments = []
        for name, value in case.items():
            arguments += as_arguments(name, value)
        found = settings(command, *arguments)
        for name, value in case.items():
            assert_holds(found, name, value)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_config_key_takes_its_released_values(command, tmp_path):
    config = tmp_path / "config.yaml"
    for case in cases(command):
        config.write_text(json.dumps(case))
        found = settings(command, "--config", str(config))
        for name, value in case.items():
            assert_holds(found, name, value)


@pytest.mark.parametrize("command", COMMANDS)
def test_one_config_with_dashes_in_its_keys_serves_every_command(command, tmp_path):
    shared = {}
    for each in COMMANDS.values():
        shared |= {name: flag["values"][0] for name, flag in each["flags"].items()}
    del shared["json"]  # a switch for inspect, and a file for eval
    del shared["kernels"]  # excludes emulate
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({name.replace("_", "-"): shared[name] for name in shared}))
    found = settings(command, "--config", str(config))
    expected = shared.keys() & COMMANDS[command]["flags"].keys()
    if command == "eval":  # beside a draft, it leaves these to prepare
        expected -= {"server", "batch_size"}
    for name in expected:
        assert_holds(found, name, shared[name])


def test_a_flag_overrides_the_config(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("steps: 5")
    assert_holds(settings("train", "--steps", "7", "--config", str(config)), "steps", 7)


def test_stop_can_be_repeated():
    assert_holds(settings("generate", "--stop", "a", "--stop", "b"), "stop", ["a", "b"])


@pytest.mark.parametrize("method", INTERFACE["methods"])
def test_a_method_keeps_its_parameters_with_their_order_and_defaults(method, speculator):
    signature = inspect.signature(getattr(speculator, method))
    released = INTERFACE["methods"][method]
    positional = [each["name"] for each in released if each["positional"]]
    assert signature.bind(*positional).arguments == {name: name for name in positional}
    signature.bind(**{each["name"]: None for each in released})
    signature.bind(*(None for each in released if "default" not in each))
    for each in released:
        if "default" in each:
            assert signature.parameters[each["name"]].default == each["default"], each["name"]


def test_stream_takes_the_keywords_of_generate_and_yields_its_text(speculator):
    options = {each["name"]: each.get("default") for each in INTERFACE["methods"]["generate"]}
    del options["prompts"]
    del options["batch_size"]
    options |= commands.OPTIONS["all filters"] | {"max_new_tokens": 12}
    (result,) = speculator.generate(["Hello"], **options)
    assert "".join(speculator.stream("Hello", **options)) == result.text


def test_each_kind_of_prompt_gives_a_result_with_the_released_fields(speculator):
    prompts = ["Hello", [{"role": "user", "content": "Hello"}], [1, 2, 3]]
    results = speculator.generate(prompts, 8)
    assert results[0].tokens == results[1].tokens
    for result in results:
        assert isinstance(result.tokens, list)
        assert isinstance(result.text, str)
        assert isinstance(result.produced, list)
        assert sum(result.produced) == len(result.tokens) - 1  # the prefill gives the first


def test_bad_input_raises_an_input_error_that_is_a_value_error(speculator):
    assert issubclass(InputError, ValueError)
    with pytest.raises(InputError):
        speculator.generate(["Hello"], temperature=-1)
