"""An answer ends at an end token of any of the target's files, in every command."""

import json

import pytest

from blockdraft.errors import InputError
from blockdraft.target.loading import load_stop_ids
from tests import tiny
from tests.target.template_kinds import ENDS, OTHERS, template_like


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_end_tokens_of_all_three_files_count(tmp_path):
    folder = tiny.save_target(tmp_path, eos_token_id=5)
    edit(folder / "generation_config.json", eos_token_id=[6, 7])
    edit(folder / "config.json", text_config={"eos_token_id": 8})
    (folder / "model.safetensors").unlink()
    assert load_stop_ids(str(folder)) == {tiny.END, 5, 6, 7, 8}
    edit(folder / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(InputError, match=r"eos_token_id in .*generation_config\.json"):
        load_stop_ids(str(folder))


def test_decoding_stops_at_an_end_token_that_only_the_tokenizer_names(cli, tmp_path):
    model = tiny.model(eos_token_id=tiny.VOCABULARY - 1)
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(tiny.chat("Hi")["messages"], add_generation_prompt=True)
    endless = tiny.reference_answer(model, prompt["input_ids"], 12)
    ended = endless[: endless.index(endless[4])]
    # The model now says the tokenizer's end token where it said that one.
    rows = model.lm_head.weight.data
    rows[[tiny.END, endless[4]]] = rows[[endless[4], tiny.END]]
    model.save_pretrained(tmp_path / "target")
    tokenizer.save_pretrained(tmp_path / "target")

    log = tiny.write_jsonl(tmp_path / "log.jsonl", [tiny.chat("Hi")])
    flags = "--target", tmp_path / "target", "--data", log, "--max-new-tokens", 12
    cli("prepare", *flags, "--out", tmp_path / "run")
    (sample,) = tiny.stored_samples(tmp_path / "run")
    assert sample.answer == [*ended, tiny.END]
    assert not sample.cut


def test_inspect_shows_the_end_tokens_that_prepare_stores(cli, tmp_path):
    tokenizer = tiny.tokenizer(template_like("GLM"), ENDS + OTHERS)
    ends = tokenizer.convert_tokens_to_ids(["<|user|>", "<|result|>"])
    target = tmp_path / "target"
    tiny.model(vocab_size=len(tokenizer), eos_token_id=ends).save_pretrained(target)
    tokenizer.save_pretrained(target)
    record = tiny.chat("Hi", "Hello", "Look", "")
    record["messages"][-1]["tool_calls"] = [{"function": {"name": "ls", "arguments": "{}"}}]
    log = tiny.write_jsonl(tmp_path / "log.jsonl", [record])

    cli(
        "prepare", "--target", target, "--data", log, "--answers", "keep", "--out", tmp_path / "run"
    )
    stored = {tokenizer.decode(each.answer) for each in tiny.stored_samples(tmp_path / "run")}
    assert stored == {"Hello<|user|>", "<call>ls {}</call><|result|>"}
    (target / "model.safetensors").unlink()
    shown = cli("inspect", log, "--target", target).out
    assert all(f" tokens\n{answer}\n" in shown for answer in stored)
