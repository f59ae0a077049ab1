"""`eval --server`, against an HTTP server that decodes with our loop and counts as engines do."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from blockdraft import Speculator


def metrics(engine, produced):
    if engine == "sglang":
        return f'sglang:spec_verify_calls_total{{model_name="a b"}} {len(produced)}.0\n'
    prefix = f"{engine}:spec_decode_num"
    lines = [f"# TYPE {prefix}_drafts_total counter", f"{prefix}_drafts_created 1.7e+09"]
    for worker, counts in enumerate((produced[::2], produced[1::2])):
        lines.append(f'{prefix}_drafts_total{{engine="{worker}"}} {len(counts)}')
        lines.append(
            f'{prefix}_accepted_tokens_total{{engine="{worker}"}} {sum(counts) - len(counts):e}'
        )
        for k in range(3):
            kept = sum(count > k + 1 for count in counts)
            lines.append(
                f'{prefix}_accepted_tokens_per_pos_total{{engine="{worker}",position="{k}"}} {kept}'
            )
    return "\n".join(lines)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models":
            self.reply(json.dumps({"data": [{"id": "tiny"}]}))
        elif self.server.engine:
            self.reply(metrics(self.server.engine, self.server.produced))
        else:
            self.send_error(404)

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages" if self.path == "/v1/chat/completions" else "prompt"]
        server.waiting.append(self)
        server.most_waiting = max(server.most_waiting, len(server.waiting))
        with server.lock:
            time.sleep(0.01)
            (result,) = server.speculator.generate([prompt], body["max_tokens"], chain=True)
            server.produced += result.produced
        server.waiting.remove(self)
        self.reply(json.dumps({"usage": {"completion_tokens": len(result.tokens)}}))

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(trained, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.speculator, server.lock = (
            Speculator.from_pretrained(trained / "draft"),
            threading.Lock(),
        )
        server.produced, server.waiting, server.most_waiting = [4] * 50, [], 0  # earlier traffic
        server.url, server.engine = f"http://127.0.0.1:{server.server_port}", "vllm"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def evaluate(cli, prompts, tmp_path):
    def run(*flags):
        fixed = "--prompts", prompts, "--limit", 5, "--max-new-tokens", 12
        run.shown = cli("eval", *fixed, *flags, "--json", tmp_path / "results.json")
        return json.loads((tmp_path / "results.json").read_text())["domains"]["counting"]

    return run


@pytest.mark.parametrize(
    ("engine", "by_ids"), [("vllm", True), ("llamacpp", False), ("sglang", True)]
)
def test_a_servers_counters_give_the_figures_of_our_eval(engine, by_ids, server, evaluate, trained):
    server.engine, draft = engine, ("--draft", trained / "draft")
    ours = evaluate(*draft, "--timed", 0)
    served = evaluate("--server", server.url, "--concurrency", 1, 3, *draft * by_ids)
    assert [each["concurrency"] for each in served["rounds"]] == [1, 3]
    assert 1 < server.most_waiting <= 3
    keys = ["prompts", "tokens", "target_passes", "acceptance_length"]
    for key in keys + ["acceptance_by_position"] * (engine != "sglang"):
        assert [each[key] for each in (served, *served["rounds"])] == [ours[key]] * 3
    assert "counting, 3 at once" in evaluate.shown.out


def test_a_server_without_metrics_gives_throughput_and_a_hint(server, evaluate):
    server.engine = None
    served = evaluate("--server", server.url, "--concurrency", 2)
    assert served["acceptance_length"] is None
    assert served["tokens_per_second"] > 0
    assert "--metrics" in evaluate.shown.err


def test_a_shared_config_keeps_its_server_for_prepare(server, evaluate, trained, tmp_path):
    (tmp_path / "shared.yaml").write_text(f"server: {server.url}\n")
    config = "--config", tmp_path / "shared.yaml"
    assert "rounds" not in evaluate(*config, "--draft", trained / "draft", "--timed", 0)
    assert "rounds" in evaluate(*config, "--concurrency", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--draft-tokens", 2), "its own --draft-tokens"),
        (("--corpus", "run"), "cannot use --corpus"),
        (("--max-length", 99), "Give --target"),
        (("--server-model", "other"), "--server-model"),
    ],
)
def test_what_a_server_cannot_honour_is_refused(flags, message, server, cli, prompts):
    assert (
        message in cli("eval", "--server", server.url, "--prompts", prompts, *flags, status=2).err
    )
