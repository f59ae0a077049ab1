"""The scripts that the docs tell users to run."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def script(repository):
    def run(name, *arguments):
        command = [str(word) for word in (sys.executable, repository / name, *arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    return run


def test_the_example_answers_its_prompts(script, trained):
    assert script("inference/python_api.py", trained / "draft").count("target passes") == 2


def test_the_benchmark_compares_like_answers(script, trained, prompts):
    flags = "--draft", trained / "draft", "--prompts", prompts, "--max-new-tokens", 16, "--timed", 3
    results = json.loads(script("eval/against_transformers.py", *flags))
    assert results["overall"]["identical_answers"] == 3
    assert results["domains"]["counting"]["acceptance_length"] > 1.5
