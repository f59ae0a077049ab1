"""SGLang's `--enable-return-aux-hidden-states` mode, as of 1.0.1.

Its DFLASH ids are ours, and `/server_info` tells them. The states come in the reply's JSON, in
place of the final state, so the teacher's logits are the server's log-probabilities. It returns
only the tokens of a request's last prefill pass: no cached prefix, and no earlier chunk.
"""

import json
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from blockdraft.config import Sampling
from blockdraft.data.capture.base import (
    REPLY_SECONDS,
    Capture,
    Captured,
    Prompt,
    address_flags,
    listed,
)
from blockdraft.data.server import GREETING_SECONDS, Aborted, sampling_fields
from blockdraft.data.transport import StatusError
from blockdraft.errors import InputError
from blockdraft.target.trace import TOP_TOKENS

JSON_BYTES = 16  # for each value: its digits in the reply, and then its float
MOST_UNEXPLAINED = 0.2  # on SmolLM2, bf16 leaves 0.01 of the log-probabilities and another head 0.7
SHIFTS = 64

# A log-probability, its token and its text. JSON has no infinity, so an impossible token has null.
Entry = tuple[float | None, int, str | None]


class FinishReason(msgspec.Struct):
    type: str


class MetaInfo(msgspec.Struct):
    finish_reason: FinishReason
    # By pass and token. Parsed at once, millions of values would each be an object, and the
    # training thread would wait for all of them.
    hidden_states: list[list[msgspec.Raw]] = msgspec.field(default_factory=list)
    input_top_logprobs: list[list[Entry] | None] = msgspec.field(default_factory=list)
    output_top_logprobs: list[list[Entry] | None] = msgspec.field(default_factory=list)


class Reply(msgspec.Struct):
    meta_info: MetaInfo


@dataclass
class SglangCapture(Capture):
    @staticmethod
    def command(target: str, taps: tuple[int, ...], depth: int, url: str | None) -> list[str]:
        return [
            *("python", "-m", "sglang.launch_server", "--model-path", target, *address_flags(url)),
            *("--enable-return-aux-hidden-states", "--speculative-algorithm", "DFLASH"),
            *("--return-aux-hidden-state-layer-ids", *map(str, taps)),
            *("--disable-radix-cache", "--chunked-prefill-size", "-1"),
        ]

    @property
    def states_layers(self) -> bool:
        return True

    @property
    def bytes_per_value(self) -> int:
        return JSON_BYTES

    def check(self, probe: list[int]) -> Tensor:
        target = self.target
        if (last := target.shape.layers - 1) in self.taps:
            raise InputError(
                f"SGLang cannot give the last layer, {last}. "
                "Choose other --target-layer-ids, or use vLLM."
            )
        self.layers = self._stated_layers()
        count = min(target.shape.vocab_size, 2 * target.shape.hidden_size)
        prompt = Prompt(probe, len(probe) - 1)
        states, ids, values = self.server.persist(lambda: self.ask(prompt, count))
        assert ids is not None and values is not None
        rows = target.lm_head_weight[ids[0].to(target.device)].float()
        if target.lm_head_bias is not None:
            rows = torch.cat([rows, target.lm_head_bias[ids[0]].float()[:, None]], dim=1)
        share = unexplained(values[0].to(target.device), rows, target.shape.softcap)
        if not share < MOST_UNEXPLAINED:
            raise self.refusal(
                f"has another model: the head of {target.identity.name} cannot give its "
                "log-probabilities"
            )
        return states

    def ask(self, prompt: Prompt, top: int = TOP_TOKENS) -> Captured:
        body = {
            "input_ids": prompt.ids,
            "sampling_params": sampling_fields(Sampling()) | {"max_new_tokens": 1},
            "return_hidden_states": True,
            "return_logprob": True,
            "logprob_start_len": prompt.first,
            "top_logprobs_num": top,
        }
        reply = self.server.send("generate", body, REPLY_SECONDS)
        meta_info = decode(reply, Reply).meta_info
        if meta_info.finish_reason.type == "abort":
            raise Aborted("it broke off a request")
        states = self._states(meta_info, len(prompt.ids))

        # The first entry is empty. Each later one, and the answer's, is of the position before it.
        rows = [
            row or [] for row in meta_info.input_top_logprobs[1:] + meta_info.output_top_logprobs
        ]
        if [len(row) for row in rows] != [top] * (len(prompt.ids) - prompt.first):
            raise ValueError("its reply lacks log-probabilities")
        ids = torch.tensor([[token for _, token, _ in row] for row in rows])
        values = [[-torch.inf if each is None else each for each, _, _ in row] for row in rows]
        return self.sound(Captured(states, ids, torch.tensor(values)))

    def _states(self, meta_info: MetaInfo, tokens: int) -> Tensor:
        """[tokens, layers, hidden]"""
        rows = [row for each in meta_info.hidden_states for row in each]
        if len(rows) != tokens:
            raise self.refusal(f"gives {len(rows)} states for {tokens} tokens")
        width = len(self.layers) * self.target.shape.hidden_size
        states = np.empty((tokens, width), np.float32)
        for index, row in enumerate(rows):
            values = decode(row, list[float | None])  # numpy takes None for NaN
            if len(values) != width:
                raise self.refusal(f"gives states of {len(values)} values, and this needs {width}")
            states[index] = values
        return torch.from_numpy(states).view(tokens, len(self.layers), -1)

    def _stated_layers(self) -> list[int]:
        try:
            info = self.server.persist(self._info)
        except StatusError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            raise InputError(
                f"{self.server.url} hides /server_info, which tells its layers. "
                "Give --server SGLang's own address."
            ) from error
        ids = info.get("return_aux_hidden_state_layer_ids")
        if not isinstance(ids, list) or not all(type(each) is int for each in ids):
            raise self.refusal("gives no hidden states")
        if info.get("aux_hidden_state_capture") not in ("dflash", "dspark"):
            raise self.refusal("does not number its layers as DFlash does")
        # Models give their states in the order of their layers, or perhaps in that of the flag.
        if ids != sorted(ids) or not set(self.taps) <= set(ids):
            raise self.refusal(
                f"has the layer ids {listed(ids)}, and this needs {listed(self.taps)} in that order"
            )
        if not info.get("disable_radix_cache") or (info.get("chunked_prefill_size") or 0) > 0:
            raise self.refusal("would leave out the states of cached prefixes or earlier chunks")
        return ids

    def _info(self) -> dict[str, Any]:
        info = json.loads(self.server.send("server_info", None, GREETING_SECONDS))
        if not isinstance(info, dict):
            raise ValueError("its /server_info is no JSON object")
        return info


def decode(text: bytes | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"its reply is garbled ({error})") from error


def unexplained(log_probabilities: Tensor, head_rows: Tensor, softcap: float | None) -> float:
    """The share of these tokens' log-probabilities that no hidden state can give through the head.

    Logits are a linear map of a state, so for more tokens than the state has channels they lie in a
    subspace that the head alone decides. [tokens], [tokens, hidden]
    """
    logits = log_probabilities[:, None]  # but for a shift, which a column of ones takes up
    if softcap:  # undoing it takes the shift itself, so each that fits within the cap is tried
        least = -softcap - float(log_probabilities.min())
        most = softcap - float(log_probabilities.max())
        shifts = torch.linspace(least, most, SHIFTS + 2, device=logits.device)[1:-1]
        logits = ((logits + shifts) / softcap).atanh()
    basis = torch.linalg.qr(torch.cat([head_rows, torch.ones_like(logits[:, :1])], dim=1)).Q
    logits = logits - logits.mean(dim=0)
    residual = logits - basis @ (basis.T @ logits)
    return float((residual.norm(dim=0) / logits.norm(dim=0)).min())
