"""A run may read from servers, and changes none."""

import os
import socket
import subprocess
import sys

import pytest

#: Each defines `ask(method, url, body)`, which returns the answer's body.
CLIENTS = {
    "urllib": """
import urllib.request
def ask(method, url, body=None):
    return urllib.request.urlopen(urllib.request.Request(url, body, method=method)).read()
""",
    "http.client": """
import http.client, urllib.parse
connections = {}
def ask(method, url, body=None):
    parts = urllib.parse.urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = connections.setdefault(parts.netloc, kind(parts.netloc))
    connection.request(method, parts.path, body)
    return connection.getresponse().read()
""",
    "requests": """
import requests
session = requests.Session()
def ask(method, url, body=None):
    return session.request(method, url, data=body).content
""",
    "httpx": """
import httpx
client = httpx.Client()
def ask(method, url, body=None):
    return client.request(method, url, content=body).content
""",
    "httpx async": """
import asyncio, httpx
async def request(method, url, body):
    async with httpx.AsyncClient() as client:
        return (await client.request(method, url, content=body)).content
def ask(method, url, body=None):
    return asyncio.run(request(method, url, body))
""",
    "aiohttp": """
import asyncio, aiohttp
async def request(method, url, body):
    async with aiohttp.ClientSession() as session, session.request(method, url, data=body) as response:
        return await response.read()
def ask(method, url, body=None):
    return asyncio.run(request(method, url, body))
""",
}
KEEPING = ["urllib", "http.client", "requests", "httpx"]


def client(name):
    pytest.importorskip(name.split()[0])
    return CLIENTS[name]


@pytest.mark.parametrize("name", CLIENTS)
def test_reads_go_out_and_writes_are_answered_here(starts, server, name):
    closed = "https://127.0.0.1:9/runs"
    code = f"""
assert ask("GET", "{server.url}/a") == b"from the server"
assert ask("PUT", "{server.url}/latest", bytes(3_000_000)) == b"{{}}"
assert ask("POST", "{closed}", b"1") == b"{{}}"
assert ask("GET", "{server.url}/b") == b"from the server"
"""
    started = starts.python(client(name) + code)
    assert server.requests == ["GET /a", "GET /b"]
    assert started.journal["answered"] == [f"PUT {server.url}/latest", f"POST {closed}"]


def test_network_allows_it_all(starts, server):
    code = f"""
import socket
ask("POST", "{server.url}/runs", b"1")
socket.create_connection(("127.0.0.1", {server.server_port}))
"""
    starts.python(client("urllib") + code, network=True)
    assert server.requests == ["POST /runs"]


@pytest.mark.parametrize("in_place", [False, True])
def test_what_cannot_be_told_apart_is_denied(starts, server, in_place):
    started = starts.run("bash", "-c", f"echo hello > /dev/tcp/127.0.0.1/{server.server_port}", in_place=in_place)
    assert started.status and "Permission denied" in started.out
    assert started.journal["denied_outside"] == [f"a connection to 127.0.0.1:{server.server_port}"]


def test_the_runs_own_server_gets_everything(starts):
    code = """
import http.server, threading
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200); self.end_headers(); self.wfile.write(b"own")
own = http.server.HTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=own.serve_forever, daemon=True).start()
assert ask("POST", f"http://localhost:{own.server_port}/", b"") == b"own"
"""
    assert not starts.python(client("urllib") + code).journal["answered"]


def test_no_datagram_or_unix_socket_leads_out(starts):
    path = str(starts.project / "daemon")
    with socket.socket(type=socket.SOCK_DGRAM) as metrics, socket.socket(socket.AF_UNIX) as daemon:
        metrics.bind(("127.0.0.1", 0))
        daemon.bind(path)
        daemon.listen()
        code = f"""
import socket, errno
address, sender = {metrics.getsockname()}, socket.socket(type=socket.SOCK_DGRAM)
assert sender.sendto(b"one", address) == sender.sendmsg([b"two"], [], 0, address) == 3
sender.connect(address)
sender.send(b"three"), sender.send(b"four")
assert socket.socket(socket.AF_UNIX).connect_ex("{path}") == errno.EACCES
"""
        assert len(set(starts.python(code).journal["denied_outside"])) == 2
        with pytest.raises(BlockingIOError):
            metrics.recv(10, socket.MSG_DONTWAIT)


def test_datagrams_reach_a_socket_in_the_private_view(starts):
    starts.python("""
import socket
receiver, sender = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(2))
receiver.bind("metrics.sock")
sender.sendto(b"a", "metrics.sock"), sender.sendmsg([b"b"], [], 0, "metrics.sock")
assert receiver.recv(1) + receiver.recv(1) == b"ab"
""")
    assert os.listdir(starts.project) == []


def test_trackers_are_put_offline_whatever_a_shell_has_set(starts):
    code = "import os; print(os.environ['WANDB_MODE'], os.environ['PYTHONPATH'], 'MLFLOW_TRACKING_URI' in os.environ)"
    variables = ["WANDB_MODE=online", "PYTHONPATH=lib", "MLFLOW_TRACKING_URI=http://127.0.0.1:9"]
    assert starts.run("env", *variables, sys.executable, "-c", code).out == "offline lib False\n"


@pytest.mark.parametrize("how", ["kill -HUP {0}", "kill -TERM -- -{0}", "/bin/kill -KILL {0}"])
def test_no_signal_leaves_the_run(starts, how):
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as outsider:
        try:
            own = "sleep 9 & kill $!; wait $!; echo $?"
            started = starts.run("bash", "-c", f"{how.format(outsider.pid)} && {{ {own}; }}")
            assert started.out.split()[-1] == "143" and outsider.poll() is None
        finally:
            outsider.kill()


def test_a_pipe_of_another_process_gets_nothing(starts):
    os.mkfifo(starts.project / "commands")
    reader = os.open(starts.project / "commands", os.O_RDONLY | os.O_NONBLOCK)
    assert starts.run("bash", "-c", "echo reload > commands").journal["denied_files"]
    assert os.read(reader, 10) == b""
    os.close(reader)


@pytest.mark.parametrize("name", KEEPING)
def test_a_saved_download_is_fetched_once_and_what_is_polled_every_time(starts, server, name, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    code = f"""
import os, pathlib
os.makedirs("{tmp_path}/.cache/set")
pathlib.Path("{tmp_path}/.cache/set/file").write_bytes(body := ask("GET", "{server.url}/set"))
pathlib.Path("latest").write_bytes(ask("GET", "{server.url}/latest"))
assert body == b"samples"
ask("GET", "{server.url}/status")
"""
    server.files = {"/set": (b"samples", {}), "/latest": (b"weights", {})}
    for _ in range(2):
        starts.python(client(name) + code)
    assert server.requests == ["GET /set", "GET /latest", "GET /status", "GET /status"]
    assert not (tmp_path / ".cache").exists()
    assert [path.read_bytes() for path in starts.cache.glob("*.unversioned")] == [b"samples"]


@pytest.mark.parametrize("name", KEEPING)
def test_a_body_with_a_version_is_reused_until_that_changes(starts, server, name):
    def first_byte(served, version):
        server.files["/weights"] = served * 100_000, {"ETag": version}
        return starts.python(client(name) + f"print(ask('GET', '{server.url}/weights')[:1].decode())").out.strip()

    assert [first_byte(b"a", "1"), first_byte(b"b", "1"), first_byte(b"c", "2")] == ["a", "a", "c"]


def test_half_a_download_is_not_kept(starts, server):
    server.files["/set"] = bytes(2**22), {"ETag": "1"}
    starts.python(f"import urllib.request; open('set', 'wb').write(urllib.request.urlopen('{server.url}/set').read(9))")
    assert not starts.cache.exists()
