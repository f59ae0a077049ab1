"""Other ways to run a target, each as a function from a request to its new tokens."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib import request as http

import torch
from transformers import AutoModelForCausalLM

from blockdraft.formats.reading import read_config
from blockdraft.inference.loop import Request
from blockdraft.target.adapter import Target

Generate = Callable[[Request], list[int]]
LOOKUP_TOKENS = 10  # as in transformers' docs


def load(name: str, target: Target) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=target.dtype).to(target.device)


def with_transformers(
    model: Any, temperature: float, request: Request, **options: Any
) -> list[int]:
    ids = torch.tensor([request.prompt], device=model.device)
    options |= {"max_new_tokens": request.max_new_tokens, "do_sample": temperature > 0}
    options |= {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    torch.manual_seed(request.seed)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, ids.shape[1] :].tolist()


def with_dflash(draft: str, model: Any, target: Target, temperature: float) -> Generate:
    from dflash import model as package

    kind = package.DFlash2DraftModel if read_config(draft)[0].head else package.DFlashDraftModel
    network, stops = kind.from_pretrained(draft, dtype=target.dtype), list(target.stop_ids)
    decode = partial(package.dflash_generate, network.to(target.device), model)

    def generate(request: Request) -> list[int]:
        ids = torch.tensor([request.prompt], device=model.device)
        torch.manual_seed(request.seed)
        return decode(ids, request.max_new_tokens, stops, temperature)[0, ids.shape[1] :].tolist()

    return generate


def with_llama_cpp(url: str, temperature: float, request: Request) -> list[int]:
    body = {"prompt": request.prompt, "n_predict": request.max_new_tokens, "seed": request.seed}
    options = {"samplers": ["temperature"], "cache_prompt": False, "return_tokens": True}
    data = json.dumps({**body, **options, "temperature": temperature}).encode()
    call = http.Request(f"{url}/completion", data, {"Content-Type": "application/json"})
    with http.urlopen(call, timeout=600) as reply:
        return json.load(reply)["tokens"]


def peers(
    draft: str, target: Target, temperature: float, assistant: str | None, servers: list[str]
) -> dict[str, Generate]:
    model = load(target.identity.name, target)
    generate = partial(with_transformers, model, temperature)
    found: dict[str, Generate] = {
        "generate": generate,
        "lookup": partial(generate, prompt_lookup_num_tokens=LOOKUP_TOKENS),
        "dflash": with_dflash(draft, model, target, temperature),
    }
    if assistant:
        found["assisted"] = partial(generate, assistant_model=load(assistant, target))
    for name, _, url in (server.partition("=") for server in servers):
        found[f"llama.cpp {name}"] = partial(with_llama_cpp, url, temperature)
    return found
