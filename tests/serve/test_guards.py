"""Who may ask, and what is refused before any work."""

import socket
import sys
from contextlib import closing

import httpx
import pytest

from blockdraft.errors import InputError
from blockdraft.serve.access import Access
from blockdraft.serve.errors import ApiError
from blockdraft.serve.listening import Address

CHAT = "/v1/chat/completions"
BODY = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
JSON = {"Content-Type": "application/json"}


def status_of_error(response):
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    return response.status_code


@pytest.mark.slow
class TestRunningServer:
    @pytest.mark.parametrize("header", ["", "Bearer", "Bearer sk-tes", "Basic sk-test", "Bearer é"])
    def test_only_health_needs_no_key(self, server, header):
        headers = {"Authorization": header.encode()}
        assert status_of_error(server.http.post(CHAT, json=BODY, headers=headers)) == 401
        for path in ("/v1/models", "/metrics"):
            assert status_of_error(server.http.get(path, headers=headers)) == 401
        assert server.http.get("/health", headers=headers).status_code == 200

    @pytest.mark.parametrize(
        ("headers", "status"),
        [
            ({"Host": "localhost:1"}, 200),
            ({"Host": "[::1]:1"}, 200),
            ({"Host": "Proxy.test"}, 200),
            ({"Host": "rebound.test"}, 403),
            ({"Host": "rebound.test", "Origin": "http://rebound.test"}, 403),
            ({"Host": "localhost.rebound.test"}, 403),
            ({"Host": "rebound.test@localhost"}, 403),
            ({"Host": "[x"}, 403),
            ({"Origin": "http://other.test"}, 403),
            ({"Origin": "http://localhost:1"}, 403),
            ({"Origin": "null"}, 403),
            ({"Origin": "http://page.test"}, 200),
            ({"Content-Type": "text/plain"}, 415),
            ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
            ({"Content-Type": "Application/JSON; charset=utf-8"}, 200),
        ],
    )
    def test_a_web_page_cannot_drive_it(self, server, headers, status):
        response = server.http.post(CHAT, json=BODY, headers=headers)
        assert response.status_code == status
        assert status == 200 or status_of_error(response)

    def test_an_allowed_page_passes_the_browsers_check_without_the_key(self, server):
        def preflight(origin):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            return server.http.options(CHAT, headers=headers | {"Authorization": ""})

        allowed = preflight("http://page.test")
        assert allowed.headers["access-control-allow-origin"] == "http://page.test"
        assert allowed.status_code == 200
        assert status_of_error(preflight("http://other.test")) == 403

    def test_wrong_paths_and_methods_get_errors_of_openais_shape(self, server):
        for path in ("/v1/embeddings", "/docs", "/openapi.json", "/v1/completions/"):
            assert status_of_error(server.http.get(path)) == 404
        assert status_of_error(server.http.get(CHAT)) == 405
        assert status_of_error(server.http.delete("/v1/models")) == 405

    def test_a_large_body_is_refused_with_or_without_its_length(self, server):
        for content in (b" " * 100_001, iter([b" " * 30_000] * 40)):
            assert status_of_error(server.http.post(CHAT, content=content, headers=JSON)) == 413
        chunked = iter([b'{"prompt": "a",', b'"max_tokens": 1}'])
        assert server.http.post("/v1/completions", content=chunked, headers=JSON).status_code == 200

    def test_a_body_that_is_no_request_is_refused(self, server):
        many = b"[" * 60_000
        assert "JSON values" in server.http.post(CHAT, content=many, headers=JSON).text
        deep = b'{"metadata": ' + b"[" * 400 + b"]" * 400 + b"}"
        for content in (b"", b"{", b"[]", b"\xff\xfe\x00", b"9" * 9000, b"[" * 40_000, deep):
            assert status_of_error(server.http.post(CHAT, content=content, headers=JSON)) == 400


def test_on_another_address_its_own_name_and_any_ip_are_hosts():
    access = Access("key", is_local=False)
    for host in (socket.gethostname(), "192.0.2.1:8000"):
        access.check_sender({"host": host})
    with pytest.raises(ApiError):
        access.check_sender({"host": "rebound.test"})
    with pytest.raises(ApiError):
        Access("").check_sender({"host": "192.0.2.1:8000"})


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--host", "0.0.0.0"), "BLOCKDRAFT_API_KEY"),
        (("--port", 70_000), "--port"),
        (("--max-queue", -1), "--max-queue"),
        (("--prefix-cache-gb", -1), "--prefix-cache-gb"),
        (("--allow-origin", "*"), "--allow-origin"),
        (("--allow-host", "box:80"), "--allow-host"),
    ],
)
def test_bad_flags_are_refused_before_the_target_is_looked_for(cli, monkeypatch, flags, named):
    monkeypatch.setenv("BLOCKDRAFT_API_KEY", " ")
    assert named in cli("serve", "--target", "/missing", *flags, status=2).err


def test_a_busy_port_is_refused_before_the_target_is_looked_for(cli):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert "--port" in cli("serve", "--target", "/missing", "--port", port, status=2).err


def test_while_it_loads_its_port_is_taken_and_answers_503():
    with closing(Address.take("127.0.0.1", 0, has_key=False)) as address:
        place = address.socket.getsockname()
        with pytest.raises(InputError, match="--port"):
            Address.take(*place, has_key=False)
        with httpx.Client(base_url=address.url, trust_env=False) as client:
            assert status_of_error(client.get("/health")) == 503
            assert status_of_error(client.post(CHAT, json=BODY)) == 503


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "blockdraft[serve]" in cli("serve", status=2).err
