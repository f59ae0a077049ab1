"""vLLM's `extract_hidden_states` mode, as of 0.35.

Its layer id i is the state after i layers, so 0 is the embedding and our tap k is its k + 1. It
gives states in ascending order, and has no route that tells their ids.

The teacher's logits come from the last layer's state, through the target's final norm and head.
That spares the server a log-probability for every prompt token, and is exact where the server's
bf16 logits are not. A server that gives the embedding in its place is asked for them instead.
"""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blockdraft.config import Sampling
from blockdraft.data.capture import vllm_files
from blockdraft.data.capture.base import (
    REPLY_SECONDS,
    Capture,
    Captured,
    Prompt,
    address_flags,
    listed,
)
from blockdraft.data.server import first_choice, sampling_fields
from blockdraft.devices import send
from blockdraft.target.tables import FinalNorm
from blockdraft.target.trace import TOP_TOKENS, Trace, top_of_teacher

EMBEDDING = -1  # as a layer
# The folder's name carries the ids, so that a server that was started for another draft shows it.
FOLDER = "/dev/shm/blockdraft-layers-"
NAMED_IDS = re.compile(r"blockdraft-layers((?:-\d+)+)")
MOST_NATS = 0.25  # between our log-probabilities and the server's, on average; bf16 gives 0.03
SAME_DIRECTION = 0.9999  # as a cosine, since some models scale their embedding


@dataclass
class VllmCapture(Capture):
    norm: FinalNorm | None = None  # None if the server gives the teacher's log-probabilities
    folder: Path | None = None  # of the latest file
    value_bytes: int = 4

    def __post_init__(self) -> None:
        self.server = replace(self.server, after_answer=vllm_files.discard)

    @staticmethod
    def command(target: str, taps: tuple[int, ...], depth: int, url: str | None) -> list[str]:
        ids = sorted({depth, *(tap + 1 for tap in taps)})
        speculation = {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": ids}},
        }
        transfer = {
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": FOLDER + "-".join(map(str, ids))},
        }
        return [
            *("vllm", "serve", target, *address_flags(url)),
            *("--speculative-config", json.dumps(speculation)),
            *("--kv-transfer-config", json.dumps(transfer)),
        ]

    @property
    def states_layers(self) -> bool:
        return False

    @property
    def bytes_per_value(self) -> int:
        return self.value_bytes

    def check(self, probe: list[int]) -> Tensor:
        captured = self.server.persist(lambda: self.ask(Prompt(probe, 0)))
        states = captured.states
        last = self.target.shape.layers - 1
        norm = self._matching_norm(captured)
        has_embedding = self._is_embedding(states[:, 0], probe)
        if norm is None and not (has_embedding and last not in self.taps):
            raise self.refusal(
                f"gives a last state from which the head of {self.target.identity.name} does not "
                "get the server's own log-probabilities. It has another model or other layer ids. "
                f"Only if the command below fails so too, put 0 for {last + 1} in both its lists"
            )

        needed = sorted({*self.taps, EMBEDDING if norm is None else last})
        layers = self._named_layers() or needed
        if not set(needed) <= set(layers):
            raise self.refusal(
                f"was started for the layer ids {listed(each + 1 for each in layers)}, "
                f"and this needs {listed(each + 1 for each in needed)}"
            )
        if states.shape[1] != len(layers):
            raise self.refusal(f"gives {states.shape[1]} layers, and this needs {len(layers)}")
        if has_embedding and EMBEDDING not in layers:
            raise self.refusal("gives the embedding as its first layer: its ids count from 1")
        self.layers = layers
        self.norm = norm
        self.value_bytes = states.element_size()
        return states

    def ask(self, prompt: Prompt) -> Captured:
        body = {"model": self.model, "prompt": prompt.ids, "max_tokens": 1}
        body |= sampling_fields(Sampling())
        if self.norm is None:
            body |= {"prompt_logprobs": TOP_TOKENS, "logprobs": TOP_TOKENS}
            body["return_tokens_as_token_ids"] = True
        reply = self.server.send("v1/completions", body, REPLY_SECONDS)
        content = json.loads(reply)
        path = vllm_files.named_file(content)
        if path is None:
            raise self.refusal("gives no hidden states")
        self.folder = path.parent
        states = vllm_files.take_states(path, prompt.ids)

        hidden = self.target.shape.hidden_size
        if states.ndim != 3 or (len(states), states.shape[2]) != (len(prompt.ids), hidden):
            raise self.refusal(
                f"gives states of shape {list(states.shape)} for {len(prompt.ids)} tokens, "
                f"and the target's hidden size is {hidden}"
            )
        named = self._named_layers() or self.layers
        if self.layers and (states.shape[1] != len(self.layers) or named != self.layers):
            raise self.refusal("now gives other layers than at the start")
        if first_choice(content).get("finish_reason") in ("abort", "error"):
            raise OSError("it broke off a request")
        if self.norm is not None:
            return self.sound(Captured(states))
        return self.sound(Captured(states, *self._top_tokens(first_choice(content), prompt)))

    def trace(
        self, captured: Captured, prompt: Prompt, positions: Tensor, taps: tuple[int, ...]
    ) -> Trace:
        if self.norm is None:
            return super().trace(captured, prompt, positions, taps)
        target = self.target
        features = self.tapped(captured, taps)
        if (last := target.shape.layers - 1) in taps:  # in process, that layer's state is normed
            features[:, taps.index(last)] = self.norm(features[:, taps.index(last)])
        hidden = self.norm(send(captured.states[positions, -1], target.device))
        top = top_of_teacher(target, hidden.to(target.dtype))
        return Trace(features.flatten(1).bfloat16(), *top)

    def _top_tokens(self, choice: dict[str, Any], prompt: Prompt) -> tuple[Tensor, Tensor]:
        """The entry of token p + 1 is what position p predicts. It may hold that token too."""
        try:
            rows = [
                {int(token): each["logprob"] for token, each in entry.items()}
                for entry in choice["prompt_logprobs"][prompt.first + 1 :]
            ]
            (answer,) = choice["logprobs"]["top_logprobs"]
            rows.append({int(key.removeprefix("token_id:")): each for key, each in answer.items()})
            ids = [sorted(row, key=row.__getitem__, reverse=True)[:TOP_TOKENS] for row in rows]
            values = [[row[token] for token in own] for row, own in zip(rows, ids, strict=True)]
            top_ids = torch.tensor(ids).view(len(prompt.ids) - prompt.first, TOP_TOKENS)
        except (KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise ValueError("its reply lacks log-probabilities") from error
        return top_ids, torch.tensor(values)

    def _matching_norm(self, captured: Captured) -> FinalNorm | None:
        """The kind of final norm with which our head gives the server's own log-probabilities."""
        _, ids, stated = captured
        assert ids is not None and stated is not None
        target = self.target
        states = captured.states[:, -1].to(target.device)

        def nats(norm: FinalNorm) -> float:
            logits = target.logits(norm(states).to(target.dtype)).float().cpu()
            own = logits.log_softmax(dim=-1).gather(-1, ids)
            return float((own - stated).abs().mean())

        best = min(target.final_norms, key=nats)
        return best if nats(best) < MOST_NATS else None

    def _is_embedding(self, states: Tensor, ids: list[int]) -> bool:
        rows = self.target.embedding[ids].float().cpu()
        cosine = torch.cosine_similarity(states.float().flatten(), rows.flatten(), dim=0)
        return bool(cosine > SAME_DIRECTION)

    def _named_layers(self) -> list[int]:
        """Empty unless the server's folder is named as in our command."""
        named = NAMED_IDS.fullmatch(self.folder.name) if self.folder else None
        return sorted({int(each) - 1 for each in named[1].split("-")[1:]}) if named else []
