"""HTTP servers that run a transformers model, and speak as vLLM 0.35 and SGLang 1.0.1 do in their
capture modes."""

import fcntl
import json
import secrets
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import torch
from safetensors.torch import save_file

from tests import tiny

ABORT = "abort"  # a fault, beside a status and these
DROP = "drop"
GARBLE = "garble"
STALL = "stall"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models":
            entry = {"id": "tiny", "max_model_len": self.server.limit, "owned_by": self.server.name}
            self.reply(200, {"data": [entry]})
        elif self.path == "/server_info" and self.server.info is not None:
            self.reply(200, self.server.info)
        else:
            self.reply(404, {"detail": "Not Found"})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body)
            fault = server.fault(body)
        if fault == STALL:
            server.ended.wait()
        elif isinstance(fault, int):
            self.reply(fault, {"message": "it went wrong"})
        elif fault == GARBLE:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"meta_info": {"hidden_states": [[[0.5, ')
        elif fault != DROP:
            with server.lock:
                content = server.respond(self.path, body, fault == ABORT)
            self.reply(200, content)

    def reply(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(msgspec.json.encode(content))  # NaN becomes null, as in SGLang

    def log_message(self, *arguments):
        pass


class Engine(ThreadingHTTPServer):
    request_queue_size = 128
    info = None

    def __init__(self, model, ids):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model = model
        self.ids = ids  # of layers, as the engine's own flag has them
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.limit = 512
        self.lock = threading.Lock()
        self.ended = threading.Event()
        self.requests = []
        self.fault = lambda body: None

    @torch.no_grad()
    def forward(self, ids):
        """The embedding and each layer's output, none of them normed, and log-probabilities."""
        last = []
        layer = self.model.get_decoder().layers[-1]
        with layer.register_forward_hook(lambda _, __, output: last.append(output)):
            output = self.model(torch.tensor([ids]), output_hidden_states=True, use_cache=False)
        states = torch.cat([*output.hidden_states[:-1], *last]).transpose(0, 1)
        return states, output.logits[0].float().log_softmax(dim=-1)

    def completion(self, body):
        tokens = tiny.reference_answer(self.model, body["prompt"], body["max_tokens"])
        reason = "stop" if tokens[-1] == tiny.END else "length"
        return {"token_ids": tokens, "finish_reason": reason}


def top(row, count):
    values, ids = row.topk(count)
    return dict(zip(ids.tolist(), values.tolist(), strict=True))


class Vllm(Engine):
    name = "vllm"

    def __init__(self, model, ids, folder):
        super().__init__(model, ids)
        self.folder = folder
        self.named_folder = folder  # in replies
        folder.mkdir(exist_ok=True)

    def respond(self, path, body, is_aborted):
        assert path == "/v1/completions"
        prompt = body["prompt"]
        states, scores = self.forward(prompt)
        choice = self.completion(body) if body.get("return_token_ids") else {"token_ids": None}
        if is_aborted:
            choice["finish_reason"] = "abort"
        if count := body.get("prompt_logprobs"):
            choice["prompt_logprobs"] = [None]
            for row, token in zip(scores, prompt[1:], strict=False):
                entries = {token: float(row[token])} | top(row, count)
                choice["prompt_logprobs"].append({k: {"logprob": v} for k, v in entries.items()})
        if count := body.get("logprobs"):
            assert body["return_tokens_as_token_ids"]
            entries = {f"token_id:{key}": each for key, each in top(scores[-1], count).items()}
            choice["logprobs"] = {"top_logprobs": [entries]}
        handed = self.hand_over(prompt, states) if self.ids else None
        return {"choices": [choice], "kv_transfer_params": handed}

    def hand_over(self, prompt, states):
        """The file is written after the reply, and is broken until its lock is released."""
        path = self.folder / f"cmpl-{secrets.token_hex(8)}.safetensors"
        lock = path.with_name(f"{path.name}.lock").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        path.write_bytes(b"half")
        tensors = {
            "hidden_states": states[:, sorted(set(self.ids))].contiguous(),
            "token_ids": torch.tensor(prompt),
        }

        def write():
            with lock:
                save_file(tensors, path)

        threading.Timer(0.002, write).start()
        return {"hidden_states_path": str(self.named_folder / path.name)}


class Sglang(Engine):
    name = "sglang"

    def __init__(self, model, ids):
        super().__init__(model, ids)
        self.cached_tokens = 0
        self.info = {
            "aux_hidden_state_capture": "dflash",
            "return_aux_hidden_state_layer_ids": ids,
            "disable_radix_cache": True,
            "chunked_prefill_size": -1,
        }

    def respond(self, path, body, is_aborted):
        if path == "/v1/completions":
            return {"choices": [self.completion(body)]}
        assert path == "/generate" and body["return_hidden_states"] and body["return_logprob"]
        if is_aborted:
            return {"text": "", "meta_info": {"finish_reason": {"type": "abort", "message": "no"}}}
        states, scores = self.forward(body["input_ids"])
        tapped = states[self.cached_tokens :, [each + 1 for each in sorted(self.ids)]]
        rows = [
            [[value, token, None] for token, value in top(row, body["top_logprobs_num"]).items()]
            for row in scores[body["logprob_start_len"] :]
        ]
        meta_info = {
            "id": secrets.token_hex(8),
            "finish_reason": {"type": "length", "length": 1},
            "input_token_logprobs": [[None, body["input_ids"][-1], None]],
            "input_top_logprobs": [None, *rows[:-1]],
            "output_top_logprobs": rows[-1:],
            "hidden_states": [tapped.flatten(1).tolist()],
        }
        return {"text": "\n", "output_ids": [rows[-1][0][1]], "meta_info": meta_info}


@contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
