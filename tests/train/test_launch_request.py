import json
import os

import pytest

from blockdraft.errors import InputError
from blockdraft.train.launch import Launch

DEEPSPEED = {"ACCELERATE_USE_DEEPSPEED": "true", "LOCAL_RANK": "0"}


@pytest.fixture
def take(monkeypatch):
    def run(environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return Launch.take()

    return run


def test_a_deepspeed_file_gives_its_zero_settings_and_leaves_no_trace(take, tmp_path):
    zero = {"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto"}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    launch = take(DEEPSPEED | {"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(tmp_path / "ds.json")})
    assert launch.zero == {"stage": 3, "overlap_comm": True}
    assert "ACCELERATE_USE_DEEPSPEED" not in os.environ


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "cpu"}, "Offloading"),
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "0"}, "Choose 1, 2 or 3"),
        ({"ACCELERATE_USE_FSDP": "true"}, "fsdp2 needs a launcher"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron-LM is not supported"),
    ],
)
def test_a_back_end_that_cannot_be_had_is_refused(environment, message, take):
    with pytest.raises(InputError, match=message):
        take(environment)
