"""Lets Python's HTTP clients read from servers, and answers their other requests in the server's place.

`http.client` is under urllib, requests and botocore. httpx and aiohttp speak HTTP by themselves.
"""

import contextlib
import errno
import io
import shutil
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial, wraps
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from progdiff.sandbox.inside.downloads import Downloads, Keeper, KeepingReader
from progdiff.sandbox.inside.imports import when_imported
from progdiff.sandbox.joining import tell_guard

_READS = ("GET", "HEAD", "OPTIONS")
_ANSWER, _ITS_HEADERS = b"{}", {"content-length": "2", "content-type": "application/json"}
_PIECE_BYTES = 2**20
_is_reading = ContextVar("is_reading", default=False)


def _around(owner: Any, name: str, function: Callable[..., Any]) -> None:
    plain = getattr(owner, name)
    setattr(owner, name, wraps(plain)(lambda *arguments, **options: function(plain, *arguments, **options)))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    token = _is_reading.set(True)
    try:
        yield
    finally:
        _is_reading.reset(token)


def _connect(plain: Any, connection: socket.socket, address: Any, /) -> Any:
    """An `HTTPConnection` may connect before its request is known, and will send that through `putrequest`."""
    client = getattr(sys.modules.get("http.client"), "HTTPConnection", ())
    connecting = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "connect")
    if _is_reading.get() or any(isinstance(frame.f_locals.get("self"), client) for frame in connecting):
        tell_guard("only reads")
    return plain(connection, address)


def _is_own_server(url: str) -> bool:
    """Whether a process of the run serves it."""
    parts = urlsplit(url)
    try:
        host = parts.hostname or ""
        host = socket.gethostbyname(host) if host in ("localhost", socket.gethostname()) else str(ip_address(host))
        return tell_guard("is own server", host, parts.port or 80)
    except (OSError, ValueError):
        return False


def _is_held_back(method: str, url: str) -> bool:
    if method.upper() in _READS or _is_own_server(url):
        return False
    parts = urlsplit(url)
    tell_guard("answered", f"{method.upper()} {parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")
    return True


def _reply(connection: socket.socket, body: io.BufferedIOBase, headers: dict[str, str]) -> None:
    lines = ["HTTP/1.1 200 OK", "connection: close", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    with contextlib.suppress(OSError), connection, body, connection.makefile("wb") as answer:
        connection.settimeout(None)
        connection.recv(_PIECE_BYTES)
        answer.write("\r\n".join(lines).encode("latin-1"))
        shutil.copyfileobj(body, answer)
        answer.flush()
        while connection.recv(_PIECE_BYTES):  # the rest of an upload
            pass


def _answer_locally(client: Any, body: io.BufferedIOBase, headers: dict[str, str]) -> None:
    if client.sock:
        client.sock.close()
    client.sock, server = socket.socketpair()
    threading.Thread(target=_reply, args=(server, body, headers), daemon=True).start()


def _url_of(client: Any, target: str) -> str:
    if "://" in target.partition("?")[0]:  # it is asked of a proxy
        return target
    host, port = (client._tunnel_host, client._tunnel_port) if client._tunnel_host else (client.host, client.port)
    scheme, host = "https" if client.default_port == 443 else "http", f"[{host}]" if ":" in host else host
    return f"{scheme}://{host}{'' if port == client.default_port else f':{port}'}{target}"


def _guard_http_client(downloads: Downloads, http: Any) -> None:
    def put_request(plain: Any, client: Any, method: str, url: str, *rest: Any, **options: Any) -> None:
        plain(client, method, url, *rest, **options)  # this sends nothing yet
        address, client.downloading = _url_of(client, url), None
        if _is_held_back(method, address):
            _answer_locally(client, io.BytesIO(_ANSWER), _ITS_HEADERS)
        elif method == "GET" and (kept := downloads.without_asking(address)):
            _answer_locally(client, *kept)
        elif method == "GET":
            client.downloading = address

    def get_response(plain: Any, client: Any) -> Any:
        response = plain(client)
        if url := getattr(client, "downloading", None):
            headers = {name.lower(): value for name, value in response.getheaders()}
            body = downloads.for_answer(url, response.status, headers)
            if isinstance(body, Keeper):
                response.fp = io.BufferedReader(KeepingReader(response.fp, body))
            elif body:
                unread, response.fp = response.fp, body
                unread.close()
                if client.sock:
                    client.sock.close()
                    client.sock = None
        return response

    _around(http.HTTPConnection, "putrequest", put_request)
    _around(http.HTTPConnection, "getresponse", get_response)


def _guard_urllib3(pools: Any) -> None:
    """It shakes hands before it asks, and a server that is to get nothing need not be reachable."""

    def make_request(plain: Any, pool: Any, conn: Any, method: str, url: str, *rest: Any, **options: Any) -> Any:
        if conn.sock is None and method.upper() not in _READS and not _is_own_server(_url_of(conn, url)):
            conn.sock, conn.is_verified = socket.socket(), True
        return plain(pool, conn, method, url, *rest, **options)

    _around(pools.HTTPConnectionPool, "_make_request", make_request)


def _guard_httpx(downloads: Downloads, httpx: Any) -> None:
    def from_file(body: io.BufferedReader) -> Iterator[bytes]:
        with body:
            yield from iter(partial(body.read, _PIECE_BYTES), b"")

    def keeping(response: Any, keeper: Keeper) -> Iterator[bytes]:
        with contextlib.closing(response.stream):
            for piece in response.stream:
                keeper.add(piece)
                yield piece

    def handle(plain: Any, transport: Any, request: Any) -> Any:
        url, is_download = str(request.url), request.method == "GET"
        if _is_held_back(request.method, url):
            return httpx.Response(200, headers=_ITS_HEADERS, content=iter([_ANSWER]))
        if is_download and (kept := downloads.without_asking(url)):
            return httpx.Response(200, headers=kept[1], content=from_file(kept[0]))
        with _reading():
            response = plain(transport, request)
        body = downloads.for_answer(url, response.status_code, dict(response.headers)) if is_download else None
        if body is None:
            return response
        if not isinstance(body, Keeper):
            response.stream.close()
        content = keeping(response, body) if isinstance(body, Keeper) else from_file(body)
        return httpx.Response(200, headers=response.headers, content=content, extensions=response.extensions)

    async def handle_async(plain: Any, transport: Any, request: Any) -> Any:
        if _is_held_back(request.method, str(request.url)):
            return httpx.Response(200, headers=_ITS_HEADERS, content=_ANSWER)
        with _reading():
            return await plain(transport, request)

    _around(httpx.HTTPTransport, "handle_request", handle)
    _around(httpx.AsyncHTTPTransport, "handle_async_request", handle_async)


def _serve_one_answer() -> str:
    listener = socket.create_server(("127.0.0.1", 0))

    def serve() -> None:
        with listener:
            _reply(listener.accept()[0], io.BytesIO(_ANSWER), _ITS_HEADERS)

    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    threading.Thread(target=serve, daemon=True).start()
    return url


def _guard_aiohttp(aiohttp: Any) -> None:
    async def request(plain: Any, session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        url = str(session._build_url(str_or_url))
        if any(name.lower() == "upgrade" for name in dict(options.get("headers") or ())) and not _is_own_server(url):
            raise PermissionError(errno.EACCES, "Permission denied for a WebSocket; --network allows it")
        if _is_held_back(method, url):
            str_or_url, options = _serve_one_answer(), options | {"proxy": None}
        with _reading():
            return await plain(session, method, str_or_url, **options)

    _around(aiohttp.ClientSession, "_request", request)


def let_only_reads_out(downloads: Downloads) -> None:
    _around(socket.socket, "connect", _connect)
    when_imported("http.client", partial(_guard_http_client, downloads))
    when_imported("urllib3.connectionpool", _guard_urllib3)
    when_imported("httpx", partial(_guard_httpx, downloads))
    when_imported("aiohttp", _guard_aiohttp)
