"""A seed gives the noise and the tokens that it gave in the release."""

import pytest
import torch

from blockdraft import Speculator
from blockdraft.inference.sampling import Stream, noise_keys, uniform
from tests.release import commands, stored

# A seed, a position and a token, with their key and their noise in each stream.
NOISE = [
    (
        (0, 0, 0),
        -6411193824288604561,
        [0.5914494981991621, 0.6733110260843623, 0.3684623290316337],
    ),
    (
        (1, 17, 258),
        -3709443711396258837,
        [0.34755575924447013, 0.9482979417963592, 0.17434489742824255],
    ),
    (
        (123456789, 4095, 151935),
        -1713982989385236498,
        [0.9091472823435712, 0.19763327758913174, 0.9613300869392744],
    ),
    (
        (2**63 - 1, 2**20, 7),
        5993588432645419764,
        [0.503414067553073, 0.6837372423419784, 0.7455261366923452],
    ),
]


@pytest.fixture(scope="module")
def seeded(released):
    return stored.read_json(released / "expected/seeded.json")


@pytest.mark.parametrize(("inputs", "key", "noise"), NOISE)
def test_the_hash_gives_the_released_noise(inputs, key, noise):
    seed, position, token = inputs
    keys = noise_keys(torch.tensor([seed]), torch.tensor([[position]]))
    assert keys.item() == key
    streams = Stream.TARGET, Stream.DRAFT, Stream.ACCEPT
    assert [uniform(keys, stream, torch.tensor([token])).item() for stream in streams] == noise


@pytest.mark.parametrize("rule", commands.RULES)
@pytest.mark.parametrize(
    ("architecture", "names"), [("dflash2", commands.OPTIONS), ("dflash", ["all filters"])]
)
def test_a_seed_gives_the_released_tokens_and_passes(architecture, names, rule, released, seeded):
    draft = released / commands.DRAFTS[architecture]
    speculator = Speculator.from_pretrained(draft, precision="fp32")
    for name in names:
        found = commands.answers(speculator, verify=rule, **commands.OPTIONS[name])
        assert found == seeded[f"{architecture}, {rule}, {name}"], name


@pytest.mark.parametrize("draft", [None, "finished/draft"])
def test_a_seed_gives_the_released_tokens_with_no_draft_and_with_a_tree(draft, released, seeded):
    folder = released / draft if draft else None
    speculator = Speculator.from_pretrained(folder, released / "target", precision="fp32")
    nodes = 8 if draft else None
    for name in ("a seed for each prompt", "all filters"):
        options = commands.OPTIONS[name]
        results = speculator.generate(commands.PROMPTS, 24, tree_nodes=nodes, **options)
        expected = [answer["tokens"] for answer in seeded[f"dflash2, coupled, {name}"]]
        assert [result.tokens for result in results] == expected, name


@pytest.mark.parametrize("name", commands.SAMPLINGS)
def test_prepare_samples_the_released_answers(name, cli, released, tmp_path):
    cli(*commands.prepare(released, "prompts", 8, *commands.SAMPLINGS[name]), "--out", tmp_path)
    assert stored.read_rows(tmp_path) == stored.read_rows(released / "expected" / name)
