"""The commands that wrote the stored files. The tests repeat them with today's code.

`root` is the folder that holds the target and the inputs. Changing a command here makes the stored
files stale, so add new ones instead.
"""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

FP32 = ("--precision", "fp32")  # auto depends on the CPU
LIVE = ("--features", "live")
SHORT = ("--max-new-tokens", 12)
STEPS = 16
TRAINING = ("--steps", STEPS, "--checkpoint-every", 8, "--global-batch", 4)
# What the release did by default, in the flags that came later.
RELEASED_RECIPE = (
    *("--draft-mlp-size", 24, "--learning-rate", 2e-3, "--weight-decay", 0.05),
    *("--recency-share", 0, "--context-share", 1, "--feature-loss", 0, "--slot-decay", 1),
)
SOURCES = {"prompts": "inputs/counting.jsonl", "repository": "inputs/repository"}
SAMPLED = ("--temperature", 0.9, "--top-p", 0.95, "--top-k", 40, "--seed", 7)
FILTERED = ("--temperature", 1.2, "--min-p", 0.05, "--repetition-penalty", 1.3)  # and no seed
SAMPLINGS = {"sampled": SAMPLED, "filtered": FILTERED}
FORMATS = ("vllm", "sglang", "speculators", "gguf", "fp8", "nvfp4")
DRAFTS = {"dflash": "dflash/draft", "dflash2": "finished/draft"}
# Each export's name, with its draft and its format.
EXPORTS = {
    f"exports/{architecture}.{format}": (draft, format)
    for architecture, draft in DRAFTS.items()
    for format in FORMATS
}
EXPORTS["exports/dflash2.gguf"] = ("narrow", "gguf")
RESULTS = ("decoded.json", "estimated.json", "served.json", "finished/report.json")

PROMPTS = ["Count to 3!!!", "Count to 8!", "Name a river."]
WARM = {"temperature": 0.8, "seed": 1}
OPTIONS = {
    "temperature": WARM,
    "a seed for each prompt": {"temperature": 0.8, "seed": [0, 2, 2**63 - 1]},
    "top_p": WARM | {"top_p": 0.6},
    "top_k": WARM | {"top_k": 3},
    "min_p": WARM | {"min_p": 0.3},
    "repetition_penalty": WARM | {"repetition_penalty": 1.5},
    "draft_temperature": WARM | {"draft_temperature": 0.2},
    "all filters": WARM | {"top_p": 0.8, "top_k": 8, "min_p": 0.1, "repetition_penalty": 1.2},
}
RULES = ("coupled", "rejection", "tokenwise")


def answers(speculator, **options):
    results = speculator.generate(PROMPTS, 24, chain=True, **options)
    return [{"tokens": each.tokens, "produced": each.produced} for each in results]


def model(root):
    return "--target", root / "target", *FP32


def prepare(root, source, count, *flags):
    data = "--data", root / SOURCES[source], "--max-prompts", count
    return "prepare", *model(root), *data, *SHORT, *LIVE, *flags


def prepare_with_cache(root):
    data = "--data", root / SOURCES["prompts"], "--max-prompts", 6
    return "prepare", *model(root), *data, *SHORT, "--features", "cache"


def prepare_domains(root):
    data = root / "inputs/chats.jsonl", root / "inputs/counting.jsonl", root / "finished"
    mix = "--mix", 2, 1, 1, "--max-prompts", 18, "--block-size", 3
    return "prepare", *model(root), "--data", *data, *mix, *SHORT, *LIVE


def train(*flags):
    return "train", *FP32, *TRAINING, *flags


def run(root):
    data = "--data", root / SOURCES["prompts"], "--max-prompts", 24
    training = "--steps", 60, "--global-batch", 4, "--block-size", 4
    return "run", *model(root), *data, *SHORT, *LIVE, *training, "--show-answers", 1


def adapt(root):
    data = root / "inputs/chats.jsonl", root / "inputs/counting.jsonl", root / "finished"
    mix = "--mix", 2, 1, 1, "--max-prompts", 18
    start = "--init", root / "finished/draft"
    return "run", *FP32, *start, "--data", *data, *mix, *SHORT, *LIVE, *TRAINING


def export(root, name):
    draft, format = EXPORTS[name]
    return "export", "--draft", root / draft, "--format", format


def write_runs(cli, root):
    """Runs that reach their end. The folder holds the target and the inputs."""
    cli(*run(root), "--out", root / "finished")
    cli(*adapt(root), "--out", root / "adapted")
    cli(*prepare_domains(root), "--out", root / "domains")
    cli(*prepare_with_cache(root), "--out", root / "cached")
    dflash = "--architecture", "dflash", "--block-size", 4, "--steps", 60, "--global-batch", 4
    cli("train", *FP32, *LIVE, "--data", root / "finished", *dflash, "--out", root / "dflash")


def write_exports(cli, root):
    # GGUF takes a DFlash2 draft only if the selector's lattice fits into a hidden state.
    narrow = shutil.copytree(root / "finished/draft", root / "narrow")
    config = json.loads((narrow / "config.json").read_text())
    config["dflash_config"]["selector_top_k"] = 4
    (narrow / "config.json").write_text(json.dumps(config))
    for name in EXPORTS:
        cli(*export(root, name), "--out", root / name)


def write_results(cli, root):
    prompts = "--prompts", f"counting={root / 'inputs/counting.jsonl'}", "--limit", 3
    chats = "--prompts", root / "inputs/chats.jsonl", "--limit", 3
    draft = "--draft", root / "finished/draft", *FP32, *SHORT
    shown = "--show-answers", 2, "--batch-size", 2
    cli("eval", *draft, *prompts, *shown, "--json", root / "decoded.json")
    cli("eval", *draft, *chats, "--estimate", "--json", root / "estimated.json")
    cli("check", *draft, *prompts, "--json", root / "check.json")
    with engine() as url:
        server = "--server", url, "--concurrency", 1, 2
        cli("eval", *server, *prompts, *SHORT, "--json", root / "served.json")


class Engine(BaseHTTPRequestHandler):
    """Counts as vLLM does. Each answer takes 4 passes, of which 2 keep a guess."""

    def do_GET(self):
        if self.path == "/v1/models":
            self.reply(json.dumps({"data": [{"id": "tiny"}]}))
            return
        count = self.server.answers
        lines = [
            f"vllm:spec_decode_num_drafts_total {4 * count}",
            f"vllm:spec_decode_num_accepted_tokens_total {2 * count}",
            f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="0"}} {2 * count}',
        ]
        self.reply("\n".join(lines))

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.answers += 1
        self.reply(json.dumps({"usage": {"completion_tokens": 7}}))

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def engine():
    with HTTPServer(("127.0.0.1", 0), Engine) as server:
        server.answers = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
