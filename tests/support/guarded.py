"""Runs a command under the guard with no Paddle, and gives it a server to talk to."""

import json
import subprocess
import sys
import threading
from collections import namedtuple
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from progdiff.protocol.task import Task, work_folder
from progdiff.runner.environment import BOOT
from progdiff.runner.guarding import guarded

Started = namedtuple("Started", "status out journal task")


class Starts:
    def __init__(self, folder):
        self.project, self.scratch, self.cache = folder / "project", folder / "scratch", folder / "cache"
        self.project.mkdir()
        self._numbers = count()

    def task(self, action="train", **changes):
        task = Task(action, str(self.scratch / str(next(self._numbers))), directory=str(self.project), timeout=60)
        downloads = [str(self.scratch / "downloads"), str(self.cache)]
        return replace(replace(task, runs_users_code=True, kept_downloads=downloads), **changes)

    def run(self, *command, before=(), **changes):
        with guarded(self.task(**changes), []) as (task, guard):
            joining = json.dumps([task.guard, str(work_folder(task.folder)), task.has_private_files])
            start = [*before, sys.executable, "-I", "-S", BOOT, "guarded", joining, *map(str, command)]
            done = subprocess.run(start, cwd=self.project, capture_output=True, text=True, timeout=100)
        return Started(done.returncode, done.stdout + done.stderr, guard.journal, task)

    def python(self, code, **changes):
        started = self.run(sys.executable, "-c", code, **changes)
        assert started.status == 0, started.out
        return started


class Server(ThreadingHTTPServer):
    """It serves `files`, each with any headers of its own, and lists every request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.files, self.requests = f"http://127.0.0.1:{self.server_port}", {}, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()

    def handle_error(self, request, address):
        """A client that has the body already hangs up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, headers = self.server.files.get(self.path, (b"from the server", {}))
        self.send_response(200)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass
