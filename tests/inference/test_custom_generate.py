"""`with_draft` against transformers' own `generate`."""

import copy
import gc
import os
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from scipy.stats import chisquare
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from blockdraft import InputError, with_draft
from blockdraft.formats.dflash import Origin, save_draft
from blockdraft.inference import custom_generate
from blockdraft.inference.costs import CostTable
from blockdraft.inference.engine import Engine
from blockdraft.target.loading import load_target
from tests import tiny
from tests.families import FAMILIES, publish

PAD = 255
PROMPT = {"input_ids": tiny.ids(9)[None]}
MASK = (torch.arange(9) >= torch.tensor([[0], [5], [2]])).long()
BATCH = {"input_ids": tiny.ids(27).view(3, 9).where(MASK == 1, PAD), "attention_mask": MASK}
LIMITS = {"max_new_tokens": 12, "pad_token_id": PAD}


@pytest.fixture(autouse=True)
def fixed_costs(monkeypatch):
    """Guesses are free, so they are verified however busy the machine is."""
    table = CostTable((1, 512), (1.0, 1.0), draft_seconds=0.0, block_size=4, widths=(1, 8))
    monkeypatch.setattr(custom_generate, "measure_costs", lambda *_: table)


def saved_draft(model, folder, **options):
    target = tiny.target(model)
    save_draft(tiny.draft(target, **options), Origin(target.identity), folder)
    return folder


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def draft(model, tmp_path_factory):
    return saved_draft(model, tmp_path_factory.mktemp("draft") / "draft")


def same_as_plain(model, decoding, **options):
    ours = model.generate(**options, custom_generate=decoding)
    assert ours.tolist() == model.generate(**options).tolist()
    return ours


def engine_of(model):
    return custom_generate.KEPT_ENGINES[model].engine


class Recorder:
    """Both a streamer and a stopping criterion, which ends a row at a multiple of five."""

    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")

    def __call__(self, ids, scores):
        self.put(ids)
        return ids[:, -1] % 5 == 0


@pytest.mark.parametrize("copy_weights", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_gets_the_same_tokens_and_the_model_is_unchanged(
    family, copy_weights, tmp_path
):
    model = publish(FAMILIES[family], tmp_path / "target")
    before = copy.deepcopy(model)
    loaded = load_target(str(tmp_path / "target"))
    save_draft(tiny.draft(loaded), Origin(loaded.identity), tmp_path / "draft")
    decoding = with_draft(tmp_path / "draft", copy_weights=copy_weights)
    ours = model.generate(**BATCH, **LIMITS, custom_generate=decoding)
    plain = before.generate(**BATCH, **LIMITS)
    assert model.generate(**BATCH, **LIMITS).equal(plain)
    if family == "llama4":  # transformers lets padding shift its attention's temperature
        for row, kept in zip(plain, MASK.bool(), strict=True):
            row[9:] = torch.tensor(tiny.reference_answer(before, row[:9][kept].tolist(), 12))
    assert ours.equal(plain)
    assert engine_of(model).target.identity.digest == loaded.identity.digest
    assert repr(model) == repr(before)
    assert model.config.get_text_config()._attn_implementation == "eager"
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(
    "shape",
    [
        {"architecture": "dflash"},
        {"architecture": "dspark"},
        {"architecture": "dspark", "own_lm_head": True, "draft_vocab_size": 100},
    ],
)
def test_every_kind_of_draft_gives_the_same_tokens(model, shape, tmp_path):
    decoding = with_draft(saved_draft(model, tmp_path / "draft", **shape))
    same_as_plain(model, decoding, **BATCH, **LIMITS)


def test_a_trained_draft_saves_passes(trained, target_folder, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(target_folder)
    inputs = tiny.tokenizer().apply_chat_template(
        tiny.chat("Count to 3!!!")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    steps = []
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: steps.append(step(engine)))
    ours = same_as_plain(model, with_draft(trained / "draft"), **inputs, max_new_tokens=16)
    assert len(steps) < 0.7 * (ours.shape[1] - inputs["input_ids"].shape[1])


@pytest.mark.parametrize("pad", [PAD, None])
def test_rows_end_at_any_end_token_and_are_padded(model, draft, pad):
    answers = model.generate(**BATCH, **LIMITS)[:, 9:].tolist()
    ends = [answers[0][2], answers[1][7], answers[2][0]]
    options = {"max_new_tokens": 12, "eos_token_id": ends, "pad_token_id": pad}
    ours = same_as_plain(model, with_draft(draft), **BATCH, **options)
    assert ours.shape[1] < 9 + 12
    assert ours[2, -1] == (pad or ends[0])


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 14},
        {"max_new_tokens": 1},
        {"max_new_tokens": 40, "repetition_penalty": 1.7},
        {"max_new_tokens": 8, "use_cache": False, "renormalize_logits": True},
        {"max_new_tokens": 8, "cache_implementation": "static"},
        {"max_new_tokens": 8, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=5)},
        {"stopping_criteria": [transformers.MaxLengthCriteria(40)]},
    ],
    ids=lambda options: ",".join(options),
)
def test_options_give_the_same_tokens(model, draft, options):
    same_as_plain(model, with_draft(draft), **PROMPT, **options)


def test_a_penalty_on_a_padded_batch_is_exact_or_refused(model, draft):
    options = BATCH | LIMITS | {"repetition_penalty": 0.5}
    try:
        same_as_plain(model, with_draft(draft), **options)
    except InputError:  # only where transformers penalizes the padding too
        with pytest.raises(ValueError, match="prompt_ignore_length"):
            transformers.RepetitionPenaltyLogitsProcessor(2.0, torch.tensor([0, 1]))


@pytest.mark.parametrize("end", [None, tiny.END])
def test_a_streamer_and_a_criterion_see_the_calls_of_plain_generate(model, draft, end):
    seen = []
    for decoding in (with_draft(draft), None):
        recorder = Recorder()
        options = {"streamer": recorder, "stopping_criteria": [recorder], "eos_token_id": end}
        model.generate(**BATCH, **LIMITS, **options, custom_generate=decoding)
        seen.append(recorder.calls)
    assert seen[0] == seen[1]
    assert seen[0][-1] == "end"


def test_a_stop_string_ends_the_answer(model, draft):
    tokenizer = tiny.tokenizer()
    answer = model.generate(**PROMPT, max_new_tokens=30)[0, 12:-1]
    stop = next(text for token in answer if (text := tokenizer.decode([token])).isalnum())
    options = PROMPT | {"max_new_tokens": 30, "stop_strings": [stop]}
    ours = same_as_plain(model, with_draft(draft), **options, tokenizer=tokenizer)
    assert ours.shape[1] < 9 + 30
    with pytest.raises(InputError, match="tokenizer"):
        model.generate(**options, custom_generate=with_draft(draft))


def test_a_dict_holds_the_sequences(model, draft):
    options = PROMPT | LIMITS | {"return_dict_in_generate": True}
    ours = model.generate(**options, custom_generate=with_draft(draft))
    assert ours.sequences.equal(model.generate(**options).sequences)


def test_a_pipeline_passes_the_draft_on(draft, model):
    own = copy.deepcopy(model)
    pipe = transformers.pipeline("text-generation", own, tokenizer=tiny.tokenizer(), device="cpu")
    options = {"max_new_tokens": 12, "do_sample": False}
    assert pipe("Hi", **options, custom_generate=with_draft(draft)) == pipe("Hi", **options)
    assert engine_of(own).planner.steps > 0


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "top_k": 6},
        {"temperature": 0.8, "top_k": 0, "top_p": 0.6},
        {"min_p": 0.25, "repetition_penalty": 1.3},
    ],
    ids=lambda options: ",".join(options),
)
def test_sampling_keeps_the_distribution(model, draft, options):
    """Of the second token, which a pass with guesses gives, after each first one."""
    options = PROMPT | options | {"do_sample": True, "num_return_sequences": 400}
    torch.manual_seed(0)
    ours = model.generate(**options, max_new_tokens=3, custom_generate=with_draft(draft))

    def probabilities(ids):
        asked = {"input_ids": ids, "num_return_sequences": 1, "max_new_tokens": 1}
        output = model.generate(**options | asked, return_dict_in_generate=True, output_scores=True)
        return output.scores[0].double().softmax(dim=-1)

    (first,) = probabilities(PROMPT["input_ids"])
    firsts = first.nonzero()
    second = probabilities(torch.cat([PROMPT["input_ids"].expand(len(firsts), -1), firsts], dim=1))
    expected = 400 * first[firsts] * second
    counts = torch.stack(
        [ours[ours[:, 9] == token, 10].bincount(minlength=tiny.VOCABULARY) for token in firsts]
    )
    assert counts[expected > 0].sum() == 400
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_sampling_follows_torchs_seed_and_greedy_decoding_leaves_it(model, draft):
    own = copy.deepcopy(model)

    def sampled(seed):
        torch.manual_seed(seed)
        options = PROMPT | LIMITS | {"do_sample": True}
        return own.generate(**options, custom_generate=with_draft(draft)).tolist()

    assert sampled(1) == sampled(1) != sampled(2)
    state = torch.get_rng_state()
    own.generate(**PROMPT, **LIMITS, custom_generate=with_draft(draft, copy_weights=True))
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 2),
        ("no_repeat_ngram_size", 2),
        ("min_new_tokens", 2),
        ("bad_words_ids", [[3]]),
        ("suppress_tokens", [3]),
        ("guidance_scale", 2.0),
        ("prefix_allowed_tokens_fn", lambda *_: [3]),
        ("typical_p", 0.5),
        ("logits_processor", [transformers.TopKLogitsWarper(3)]),  # before the temperature
        ("logits_processor", [lambda ids, scores: scores]),
        ("prompt_lookup_num_tokens", 3),
        ("assistant_model", tiny.model()),
        ("synced_gpus", True),
        ("output_scores", True),
        ("output_hidden_states", True),
        ("inputs_embeds", torch.zeros(1, 9, 32)),
        ("past_key_values", transformers.DynamicCache()),
        ("position_ids", torch.arange(1, 10)[None]),
        ("attention_mask", MASK[1:2].flip(1)),
        ("labels", PROMPT["input_ids"]),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(model, draft, name, value):
    options = {"do_sample": True, "temperature": 0.5, "eos_token_id": tiny.END, name: value}
    with pytest.raises(InputError, match=name):
        model.generate(**PROMPT, **LIMITS, **options, custom_generate=with_draft(draft))


def test_a_multimodal_model_answers_text_and_refuses_images(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
    parts = {"text_config": tiny.SIZES, "vision_config": vision, "mm_tokens_per_image": 1}
    config = AutoConfig.for_model("gemma3", **parts, image_token_index=257)
    model = AutoModelForImageTextToText.from_config(config).eval()
    decoding = with_draft(saved_draft(model, tmp_path / "draft"))
    same_as_plain(model, decoding, **BATCH, **LIMITS, token_type_ids=torch.zeros_like(MASK))
    image = {"input_ids": torch.tensor([[257, 3]]), "pixel_values": torch.zeros(1, 3, 4, 4)}
    with pytest.raises(InputError, match="pixel_values"):
        model.generate(**image, **LIMITS, custom_generate=decoding)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.half(), "float16"),
        (lambda model: model.train(), "training mode"),
        (lambda model: model.lm_head.to("meta"), "device_map"),
        (lambda model: model.lm_head.register_forward_hook(lambda *_: None), "hook on lm_head"),
    ],
)
def test_a_model_that_a_twin_would_not_answer_like_is_refused(model, draft, change, message):
    own = copy.deepcopy(model)
    change(own)
    with pytest.raises(InputError, match=message):
        own.generate(**PROMPT, **LIMITS, custom_generate=with_draft(draft))


@pytest.mark.parametrize("changes", [{"seed": 1}, {"hidden_size": 16}])
def test_a_draft_for_another_target_is_refused(draft, changes):
    with pytest.raises(InputError, match="another target"):
        tiny.model(**changes).generate(**PROMPT, **LIMITS, custom_generate=with_draft(draft))


def test_the_context_limit_is_refused_once_it_is_reached(tmp_path):
    model = tiny.model(max_position_embeddings=16)
    decoding = with_draft(saved_draft(model, tmp_path / "draft"))
    with pytest.raises(InputError, match="context limit of 16"):
        model.generate(**BATCH, **LIMITS, custom_generate=decoding)
    assert not engine_of(model).has_work
    same_as_plain(model, decoding, **PROMPT, max_length=16)


def test_the_weights_are_shared_and_the_engine_lives_as_long_as_the_model(model, tmp_path):
    own = copy.deepcopy(model)
    draft = saved_draft(model, tmp_path / "draft")
    with torch.inference_mode():
        own.generate(**PROMPT, **LIMITS, custom_generate=with_draft(draft, copy_weights=False))
    engine = weakref.ref(engine_of(own))
    same_as_plain(own, with_draft(draft, copy_weights=False), **BATCH, **LIMITS)
    assert engine_of(own) is engine()
    lent = [*engine().target.decoder.backbone.parameters(), engine().target.lm_head.weight]
    assert {each.data_ptr() for each in lent} == {each.data_ptr() for each in own.parameters()}

    os.utime(draft / "model.safetensors", (2**32, 2**32))
    same_as_plain(own, with_draft(draft, copy_weights=False), **PROMPT, **LIMITS)
    assert engine_of(own) is not engine()
    engine = weakref.ref(engine_of(own))
    del own
    gc.collect()
    assert engine() is None


@pytest.mark.parametrize("copy_weights", [False, True])
def test_changed_weights_are_followed(model, draft, copy_weights):
    own = copy.deepcopy(model)
    decoding = with_draft(draft, copy_weights=copy_weights)
    first = same_as_plain(own, decoding, **PROMPT, **LIMITS)
    tiny.shaken(own.model.layers)
    assert not same_as_plain(own, decoding, **PROMPT, **LIMITS).equal(first)
    own.bfloat16().generate(**PROMPT, **LIMITS, custom_generate=decoding)
    assert engine_of(own).target.dtype == torch.bfloat16


def test_threads_take_turns(model, draft):
    def answer(inputs):
        return model.generate(**inputs, **LIMITS, custom_generate=with_draft(draft)).tolist()

    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(answer, [PROMPT, BATCH] * 2))
    assert answers == [model.generate(**each, **LIMITS).tolist() for each in [PROMPT, BATCH] * 2]


def test_the_example_gives_the_tokens_of_plain_generate(
    repository, target_folder, tmp_path, monkeypatch, capsys
):
    draft = saved_draft(AutoModelForCausalLM.from_pretrained(target_folder), tmp_path / "draft")
    monkeypatch.setattr("sys.argv", ["", str(draft), str(target_folder)])
    runpy.run_path(str(repository / "inference/with_transformers.py"))
    assert capsys.readouterr().out.endswith("without the draft: True\n")
