"""Keeps connections and datagrams among the processes of the run, but for those that a Python has vouched for."""

import errno
import os
import socket
import struct
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address

from progdiff.sandbox.lookup import Lookup
from progdiff.sandbox.settings import GuardSettings, Journal
from progdiff.sandbox.syscalls import Syscall
from progdiff.sandbox.tracee import WORKING_FOLDER, Tracee
from progdiff.sandbox.view import View, error, mode_of

_LONGEST_ADDRESS = 128
#: How an address starts.
_UNIX, _IPV4, _IPV6 = (struct.pack("H", family) for family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6))
_PLACE_OF_HOST = {_IPV4: slice(4, 8), _IPV6: slice(8, 24)}
#: `struct msghdr` up to its count of buffers, and its whole size.
_MESSAGE, _MESSAGE_BYTES = struct.Struct("PIPN"), 56
_DNS_PORT = 53
_LISTENING = "0A"
#: The daemons that look up hosts and users, and the NVIDIA driver's.
_SYSTEM_SERVICES = (
    *("/run/nscd/", "/var/run/nscd/", "/run/systemd/resolve/", "/run/systemd/userdb/", "/var/lib/sss/", "/run/nslcd/"),
    *("/run/nvidia", "/var/run/nvidia", "/tmp/nvidia-mps"),
)
Host = IPv4Address | IPv6Address


def _host(address: str | bytes) -> Host:
    host = ip_address(address)
    return getattr(host, "ipv4_mapped", None) or host


def _internet_address(address: bytes) -> tuple[Host, int] | None:
    place = _PLACE_OF_HOST.get(address[:2])
    if place is None or len(address) < place.stop:
        return None
    return _host(address[place]), int.from_bytes(address[2:4], "big")


def _is_of_this_machine(host: Host) -> bool:
    try:
        with socket.socket(socket.AF_INET if host.version == 4 else socket.AF_INET6) as probe:
            probe.bind((str(host), 0))
    except OSError:
        return False
    return True


def _receivers(protocol: str, host: Host, port: int) -> set[int]:
    """The inodes of the sockets that listen there."""
    inodes = set()
    for table in filter(os.path.exists, (f"/proc/net/{protocol}", f"/proc/net/{protocol}6")):
        with open(table) as file:
            rows = [line.split() for line in file if f":{port:04X} " in line]
        for row in rows:
            words, _, own_port = row[1].partition(":")  # each word of 32 bits is in the machine's order
            bound = _host(b"".join(bytes.fromhex(words[at : at + 8])[::-1] for at in range(0, len(words), 8)))
            is_there = int(own_port, 16) == port and (bound == host or bound.is_unspecified or host.is_unspecified)
            if is_there and (protocol == "udp" or row[3] == _LISTENING):
                inodes.add(int(row[9]))
    return inodes


class Sockets:
    """Each method that takes a `Syscall` is its effect."""

    def __init__(self, settings: GuardSettings, view: View, lookup: Lookup, journal: Journal) -> None:
        self._settings, self._view, self._lookup, self._journal = settings, view, lookup, journal
        self._is_open = settings.python.may_reach_servers
        #: The inodes of the sockets that the run has bound, and the names of its Unix sockets.
        self._own_inodes: set[int] = set()
        self._own_names: set[str] = set()
        self._other_nodes: set[Host] = set()
        #: The threads whose next connection is that of an HTTP client which will only read.
        self.vouched_for: set[int] = set()
        self._folders: dict[int, int] = {}
        self._sink: socket.socket | None = None

    def admit(self, nodes: list[str]) -> None:
        self._other_nodes.update(map(_host, nodes))

    def is_own_server(self, host: str, port: int) -> bool:
        return _is_of_this_machine(_host(host)) and bool(_receivers("tcp", _host(host), port) & self._own_inodes)

    def listen(self, tracee: Tracee, call: Syscall) -> None:
        self._own_inodes.add(os.stat(f"/proc/{tracee.thread}/fd/{tracee.integer(0)}").st_ino)

    def bind(self, tracee: Tracee, call: Syscall) -> None:
        address = _address(tracee, tracee.arguments[1], tracee.integer(2))
        self.listen(tracee, call)
        if address[:2] == _UNIX:
            name, changed = self._unix_socket(tracee, address, self._view.for_creating)
            self._own_names.add(name)
            _use(tracee, 1, address, changed)
        elif address[:2] == _IPV4 and int.from_bytes(address[2:4], "big") == self._settings.store_port:
            _use(tracee, 1, address, address[:4] + socket.inet_aton("127.0.0.1") + address[8:])

    def connect(self, tracee: Tracee, call: Syscall) -> None:
        address = _address(tracee, tracee.arguments[1], tracee.integer(2))
        is_vouched_for = tracee.thread in self.vouched_for
        self.vouched_for.discard(tracee.thread)
        _use(tracee, 1, address, self._destination(tracee, address, self._is_open or is_vouched_for, is_sending=False))

    def send_to(self, tracee: Tracee, call: Syscall) -> None:
        address = _address(tracee, tracee.arguments[4], tracee.integer(5))
        _use(tracee, 4, address, self._destination(tracee, address, self._is_open, is_sending=True))

    def send_message(self, tracee: Tracee, call: Syscall) -> None:
        message = tracee.read(tracee.arguments[1], _MESSAGE_BYTES)
        name, size, buffers, count = _MESSAGE.unpack_from(message)
        address = _address(tracee, name, size)
        if (changed := self._destination(tracee, address, self._is_open, is_sending=True)) != address:
            head = _MESSAGE.pack(tracee.push(changed), len(changed), buffers, count)
            tracee.set_argument(1, head + message[_MESSAGE.size :] + bytes(8))
            if call.name == "sendmmsg":  # the caller then comes back with the other messages
                tracee.set_argument(2, 1)

    def _destination(self, tracee: Tracee, address: bytes, is_allowed: bool, is_sending: bool) -> bytes:
        if address[:2] == _UNIX:
            name, changed = self._unix_socket(tracee, address, self._view.real)
            if not (is_allowed or name in self._own_names or name.startswith(_SYSTEM_SERVICES)):
                self._refuse_unix_socket(name)
            return changed
        if is_allowed or (found := _internet_address(address)) is None:
            return address
        host, port = found
        if port in (0, _DNS_PORT) or host in self._other_nodes:
            return address
        kind = os.getxattr(f"/proc/{tracee.thread}/fd/{tracee.integer(0)}", "system.sockprotoname")
        protocol, is_local = "udp" if kind.startswith(b"UDP") else "tcp", _is_of_this_machine(host)
        receivers = _receivers(protocol, host, port) if is_local else set()
        if receivers & self._own_inodes:
            return address
        if protocol == "udp":
            if is_sending:  # one that only connects may be asking for this machine's address
                self._journal(denied_outside=f"datagrams to {host}:{port}")
            return self._to_nowhere(address, host)
        if is_local and not receivers:  # a rank may come before its peer listens
            raise error(errno.ECONNREFUSED)
        self._journal(denied_outside=f"a connection to {host}:{port}")
        raise error(errno.EACCES)

    def _to_nowhere(self, address: bytes, host: Host) -> bytes:
        """Nothing can listen on port 0. On loopback that would be an error at once, so the guard takes those itself."""
        if address[:2] == _IPV4 and host.is_loopback:
            if self._sink is None:
                self._sink = socket.socket(type=socket.SOCK_DGRAM)
                self._sink.bind(("127.0.0.1", 0))
            sink, port = self._sink.getsockname()
            return address[:2] + int(port).to_bytes(2, "big") + socket.inet_aton(sink) + address[8:]
        return address[:2] + bytes(2) + address[4:]

    def _refuse_unix_socket(self, name: str) -> None:
        if name.startswith("@"):
            with open("/proc/net/unix", errors="replace") as file:
                if not any(line.endswith(f" {name}\n") for line in file):
                    raise error(errno.ECONNREFUSED)
        elif not mode_of(name):
            raise error(errno.ENOENT)
        self._journal(denied_outside=f"a connection to {name}")
        raise error(errno.EACCES)

    def _unix_socket(self, tracee: Tracee, address: bytes, place: Callable[[str], str]) -> tuple[str, bytes]:
        """Its real path, or its abstract name as /proc shows it; and the address that leads there."""
        if not (given := os.fsdecode(address[2:].partition(b"\0")[0])):
            return os.fsdecode(address[2:].replace(b"\0", b"@")), address
        location = self._lookup.find(tracee, given, WORKING_FOLDER, True)
        real = place(location.path) if self._settings.has_private_files else location.path
        if not location.is_diverted and real == location.path:
            return real, address
        # An address holds 108 bytes, which may be too few for the real path. So it goes through an open folder.
        folder, name = os.path.split(real)
        if (inode := os.stat(folder).st_ino) not in self._folders:
            self._folders[inode] = os.open(folder, os.O_PATH)
        return real, _UNIX + os.fsencode(f"/proc/{os.getpid()}/fd/{self._folders[inode]}/{name}\0")


def _address(tracee: Tracee, at: int, size: int) -> bytes:
    return tracee.read(at, min(size, _LONGEST_ADDRESS)) if at and size > 0 else b""


def _use(tracee: Tracee, argument: int, given: bytes, address: bytes) -> None:
    """The argument after an address is its size."""
    if address != given:
        tracee.set_argument(argument, address)
        tracee.set_argument(argument + 1, len(address))
