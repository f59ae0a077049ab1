"""Other ways to run a target, each as a function from a request to its new tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import urllib3
from transformers import AutoModelForCausalLM

from blockdraft.formats.reading import read_config
from blockdraft.inference.sequence import Request
from blockdraft.target.adapter import Target

LOOKUP_TOKENS = 10  # as in transformers' docs
OPENVINO_LOOKUP_TOKENS = 5  # both as in OpenVINO GenAI's sample
OPENVINO_NGRAM_SIZE = 3


class Answer(NamedTuple):
    tokens: list[int]
    passes: int = 0  # of the target after the prefill, where they are counted


Generate = Callable[[Request], Answer]


def load(name: str, target: Target) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=target.dtype).to(target.device)


def with_transformers(model: Any, request: Request, **options: Any) -> Answer:
    ids = torch.tensor([request.prompt], device=model.device)
    temperature = request.sampling.temperature
    options |= {"max_new_tokens": request.max_new_tokens, "do_sample": temperature > 0}
    if temperature > 0:
        options |= {"temperature": temperature, "top_k": 0, "top_p": 1.0}
    torch.manual_seed(request.seed)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return Answer(output[0, ids.shape[1] :].tolist())


def with_dflash(draft: str, model: Any, target: Target) -> Generate:
    from dflash import model as package

    config, _ = read_config(draft)
    kinds = {"dflash": package.DFlashDraftModel, "dflash2": package.DFlash2DraftModel}
    network = kinds[config.architecture].from_pretrained(draft, dtype=target.dtype)
    decode = partial(package.dflash_generate, network.to(target.device), model)

    def generate(request: Request) -> Answer:
        ids = torch.tensor([request.prompt], device=model.device)
        torch.manual_seed(request.seed)
        stops = list(target.stop_ids)
        output = decode(ids, request.max_new_tokens, stops, request.sampling.temperature)
        return Answer(output[0, ids.shape[1] :].tolist())

    return generate


def with_llama_cpp(url: str, request: Request) -> Answer:
    body = {
        "prompt": request.prompt,
        "n_predict": request.max_new_tokens,
        "seed": request.seed,
        "temperature": request.sampling.temperature,
        "samplers": ["temperature"],
        "cache_prompt": False,
        "return_tokens": True,
    }
    reply = urllib3.request("POST", f"{url}/completion", json=body, timeout=600)
    return Answer(reply.json()["tokens"])


def with_openvino(gguf_file: str, lookup: bool) -> Generate:
    import openvino
    import openvino_genai

    properties = {"prompt_lookup": True} if lookup else {}
    pipeline = openvino_genai.LLMPipeline(gguf_file, "CPU", **properties)

    def generate(request: Request) -> Answer:
        config = pipeline.get_generation_config()
        config.max_new_tokens = request.max_new_tokens
        config.do_sample = request.sampling.temperature > 0
        if config.do_sample:
            config.temperature = request.sampling.temperature
            config.rng_seed = request.seed
        if lookup:
            config.num_assistant_tokens = OPENVINO_LOOKUP_TOKENS
            config.max_ngram_size = OPENVINO_NGRAM_SIZE
        ids = openvino.Tensor(np.array([request.prompt]))
        return Answer(pipeline.generate(ids, config).tokens[0])

    return generate


def transformers_peers(draft: str, target: Target, assistant: str | None) -> dict[str, Generate]:
    model = load(target.identity.name, target)
    generate = partial(with_transformers, model)
    found: dict[str, Generate] = {
        "generate": generate,
        "prompt lookup": partial(generate, prompt_lookup_num_tokens=LOOKUP_TOKENS),
        "dflash": with_dflash(draft, model, target),
    }
    if assistant:
        found["assisted"] = partial(generate, assistant_model=load(assistant, target))
    return found


def engine_peers(llama_cpp_servers: list[str], openvino_gguf: str | None) -> dict[str, Generate]:
    found: dict[str, Generate] = {}
    for server in llama_cpp_servers:
        name, _, url = server.partition("=")
        found[f"llama.cpp {name}"] = partial(with_llama_cpp, url)
    if openvino_gguf:
        found["openvino plain"] = with_openvino(openvino_gguf, lookup=False)
        found["openvino lookup"] = with_openvino(openvino_gguf, lookup=True)
    return found
