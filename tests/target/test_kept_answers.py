"""A kept answer is what the model wrote after its serving prompt, or it is refused."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from blockdraft.data.encoding import encode_logged
from blockdraft.sources.example import Conversation
from blockdraft.target.chat import Chat, Refused
from tests import tiny
from tests.target.template_kinds import (
    BLOCK,
    KINDS,
    RECENT,
    STOP_IDS,
    Turn,
    template_like,
    tokenizer_of,
    turns,
    when,
)

TOOLS = [{"type": "function", "function": {"name": "ls", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "ls", "arguments": {"path": "é"}}}
QUESTION = [{"role": "user", "content": "Hi"}]

WORDS = st.lists(st.sampled_from(["a", "ls", "é😀", '"', "{{ x }}", "1\n\n2", "<b>"]), max_size=3)
TEXTS = WORDS.map(" ".join)
CALLS = st.fixed_dictionaries(
    {"name": st.sampled_from(["ls", "cat"]), "arguments": st.fixed_dictionaries({"path": TEXTS})}
)
PARTS = st.tuples(TEXTS, TEXTS, st.just([]) | st.lists(CALLS, min_size=1, max_size=2))


def logged(turn, is_inline):
    message = {"role": "assistant", "content": turn.text}
    if is_inline:  # by a server without a reasoning parser, after a prompt that opens the block
        message["content"] = f"{turn.reasoning}\n</think>\n\n{turn.text}"
    elif turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [{"type": "function", "function": each} for each in turn.calls]
    return message


def as_served(message):
    """Each family's server gives reasoning the name that its template reads, where it takes any."""
    if "reasoning_content" not in message:
        return message
    names = {"reasoning": message["reasoning_content"], "thinking": message["reasoning_content"]}
    return message | names


@pytest.mark.parametrize("name", KINDS)
def test_prompt_and_kept_answer_are_what_the_model_saw_and_wrote(name):
    kind = KINDS[name]
    tokenizer = tokenizer_of(kind.template)
    chat = Chat(tokenizer)
    outcomes = []

    @settings(max_examples=20)
    @example([("Hm.", "One", []), ("So.", "", [CALL["function"]]), ("Ah.", "Two", [])], True, True)
    @example([("", "One", []), ("", "Two", []), ("", "Three", [])], False, False)
    @given(st.lists(PARTS, min_size=1, max_size=4), st.booleans(), st.booleans())
    def check(parts, switch, has_system):
        thinking = {"always": True, "never": False}.get(kind.reasons, switch)
        messages = [{"role": "system", "content": "Be brief."}] * has_system + QUESTION
        is_inline = switch and "R1" in name  # whose answers are not kept from stripped parts
        written = []
        for reasoning, text, calls in parts:
            turn = Turn(reasoning * thinking, text or "Yes" * (not calls), calls, thinking)
            written.append(turn)
            results = [{"role": "tool", "content": 'a "b"\n'}] * len(calls)
            messages += [logged(turn, is_inline), *(results or QUESTION)]
        variables = {"enable_thinking": thinking}
        examples = Conversation(messages, "", "", TOOLS, variables=variables).examples()

        for number, turn in enumerate(written):
            is_shown = all(map(kind.is_shown, written[:number]))
            is_kept = (is_inline or kind.is_kept(turn)) and is_shown
            history = [as_served(message) for message in examples[number].history]
            outcomes.append(is_kept)
            if not is_kept:
                with pytest.raises(Refused, match=r"; (give|drop) |refuses it \(both"):
                    encode_logged(examples[number], chat, 5000, STOP_IDS)
                continue
            sample = encode_logged(examples[number], chat, 5000, STOP_IDS)
            seen = tokenizer.apply_chat_template(
                history, tools=TOOLS, add_generation_prompt=True, **variables
            )
            assert sample.prompt == seen["input_ids"]
            assert tokenizer.decode(sample.answer) == kind.writes(turn)
            assert sample.answer == tokenizer.encode(kind.writes(turn))

    check()
    assert sum(outcomes) >= 4


def kept(template, history=QUESTION, cut=False, stop_ids=STOP_IDS, thinking=True, **answer):
    chat = Chat(tokenizer_of(template), None, {"enable_thinking": thinking})
    answer = {"role": "assistant", "content": ""} | answer
    return chat.tokenizer.decode(chat.answer_ids(history, None, answer, stop_ids, cut))


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3.5", "MiniMax M2", "DeepSeek R1"])
@pytest.mark.parametrize(
    "parts",
    [
        {"reasoning_content": "Hm.\n", "content": "\n\n  Yes\n"},
        {"content": "<think>\nHm.\n</think>\n\n  Yes\n"},
    ],
)
def test_a_log_that_keeps_the_space_or_the_tags_gives_the_same_answer(family, parts):
    opening = "<think>\n" if family == "Qwen3" else ""
    assert kept(template_like(family), **parts) == opening + "Hm.\n</think>\n\n  Yes\n<|end|>"


def test_text_that_closes_the_prompts_block_is_kept_as_it_is():
    written = "Hm.\n</think>\n\nYes"
    assert kept(template_like("DeepSeek R1"), content=written) == written + "<|end|>"


def test_text_that_only_mentions_a_tag_is_not_split_at_it():
    written = kept(template_like("Qwen3"), thinking=False, content="Strip </think> first")
    assert written == "Strip </think> first<|end|>"


def test_an_answer_never_trains_inside_a_block_that_stays_open():
    template = turns(block="<think>", opening="<think>")
    with pytest.raises(Refused, match="opens a thinking block"):
        kept(template, content="Yes")


@pytest.mark.parametrize("family", ["Qwen3", "GLM", "Gemma 4"])
def test_reasoning_under_a_prompt_that_forbids_it_is_refused(family):
    with pytest.raises(Refused, match="--template-kwargs"):
        kept(template_like(family), thinking=False, content="Yes", reasoning_content="Hm.")


def test_a_target_that_never_reasons_keeps_the_rest_of_another_models_answer():
    assert kept(turns(), content="Yes", reasoning_content="Hm.") == "Yes<|end|>"


def test_text_that_a_template_moves_behind_the_calls_is_refused():
    template = turns(block="{{ (m.tool_calls or [])|tojson }}", calls="")
    with pytest.raises(Refused, match="after its tool calls"):
        kept(template, content="Let me look.", tool_calls=[CALL])


@pytest.mark.parametrize(
    "parts",
    [
        {"content": "It ends with <|end|>, you see."},
        {"tool_calls": [{"function": {"name": "ls", "arguments": {"path": "<|end|>"}}}]},
    ],
)
def test_an_answer_is_not_cut_off_at_an_end_token_that_it_quotes(parts):
    with pytest.raises(Refused, match="holds an end token"):
        kept(turns(), **parts)


def test_an_answer_cut_in_its_reasoning_closes_no_block():
    assert kept(template_like("Qwen3"), cut=True, reasoning_content="Hm, so") == "<think>\nHm, so"
    assert kept(template_like("GLM"), thinking=False, cut=True, content="Ye") == "Ye"


def test_an_answer_cut_in_the_block_that_its_prompt_opens_gets_no_closing_tag():
    template = template_like("Qwen3.5")
    with pytest.raises(Refused, match="while it was thinking"):
        kept(template, cut=True, content="Hm, so")
    assert kept(template, cut=True, reasoning_content="Hm, so") == "Hm, so"
    assert kept(template, cut=True, content="Hm.\n</think>\n\nYe") == "Hm.\n</think>\n\nYe"
    assert kept(template, cut=True, thinking=False, content="Ye") == "Ye"


@pytest.mark.parametrize("arguments", ['{"path": "x', {}])
def test_a_call_that_was_cut_is_not_finished_by_the_template(arguments):
    unfinished = {"function": {"name": "ls", "arguments": arguments}}
    with pytest.raises(Refused, match="cut its tool call"):
        kept(turns(), cut=True, tool_calls=[CALL, unfinished])
    assert kept(turns(), cut=True, tool_calls=[CALL]) == '<call>ls {"path": "é"}</call>'


@pytest.mark.parametrize(("space", "written"), [("\n\n", "\n\n"), ("", "\n\n"), (" ", " ")])
def test_a_call_after_inline_thinking_is_not_spaced_as_one_after_text(space, written):
    line_break = "{{ '\n' if m.content and m.tool_calls }}"
    template = turns(when(RECENT, BLOCK), content="{{ m.content }}" + line_break)
    thinking = "<think>\nHm.\n</think>"
    answer = kept(template, content=thinking + space, tool_calls=[CALL])
    assert answer == thinking + written + '<call>ls {"path": "é"}</call><|end|>'


def test_a_turn_that_no_end_token_closes():
    tokenizer = tokenizer_of("")
    other, another = tokenizer.convert_tokens_to_ids(["<|return|>", "<|call|>"])
    assert kept(turns(), stop_ids={other}, content="Yes") == "Yes<|end|>"
    with pytest.raises(Refused, match=r"generation_config\.json"):
        kept(turns(), stop_ids={other, another}, content="Yes")
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    plain += "{% if add_generation_prompt %}assistant:{% endif %}"
    assert kept(plain, stop_ids={other}, content="Yes") == " Yes<|return|>"


@pytest.mark.parametrize("template", [tiny.TEMPLATE, "none"])
def test_sentencepiece_puts_no_space_before_an_answer(template):
    letters = sorted(set("▁\nHiYesuratn"))
    core = Tokenizer(BPE({letter: i for i, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens(tiny.SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")
    answer = {"role": "assistant", "content": "Yes"}
    ids = Chat(tokenizer, template).answer_ids(QUESTION, None, answer, {tokenizer.eos_token_id})
    assert tokenizer.tokenize("Yes")[0] == "▁"
    assert tokenizer.convert_ids_to_tokens(ids) == ["Y", "e", "s", "<|end|>"]


def test_an_example_renders_its_history_three_times(monkeypatch):
    chat = Chat(tokenizer_of(template_like("GLM")))
    render = chat.tokenizer.apply_chat_template
    sizes = []

    def counted(messages, **options):
        sizes.append(len(messages))
        return render(messages, **options)

    monkeypatch.setattr(chat.tokenizer, "apply_chat_template", counted)
    step = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool"}]
    step[1]["content"] = "Done"
    examples = Conversation(QUESTION + step * 4, "", "", TOOLS).examples()
    encode_logged(examples[2], chat, 5000, STOP_IDS)
    sizes.clear()
    encode_logged(examples[3], chat, 5000, STOP_IDS)
    assert sizes == [7, 7, 8]
