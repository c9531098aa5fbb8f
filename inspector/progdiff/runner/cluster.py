"""Where the machines of a job meet, in the only form that Paddle's launcher understands."""

import os
import socket
from dataclasses import dataclass, replace
from ipaddress import ip_address

import psutil

from progdiff.errors import ProgdiffError


@dataclass(frozen=True)
class Cluster:
    nodes: int = 1
    master: str | None = None
    node_rank: int | None = None
    host: str | None = None

    @property
    def is_local(self) -> bool:
        return self.master is None or self.master.startswith("127.")

    def resolved(self) -> "Cluster":
        """With addresses for names. The launcher serves as master only if that address is, to the letter, its host."""
        if self.master is None and self.nodes == 1:
            return replace(self, host="127.0.0.1")
        name, _, port = (self.master or "").rpartition(":")
        if not name or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise ProgdiffError("--nnodes needs --master HOST:PORT, the same on every node")
        master = _address(name, "--master")
        given = self.host or (None if _is_loopback(master) else os.environ.get("POD_IP"))
        host = _address(given, "--host") if given else None
        if _is_loopback(master) and name not in ("localhost", master) and host is None:
            raise ProgdiffError(
                f"--master {name} is {master} here, which other machines cannot reach; "
                "give this machine's address with --host (127.0.0.1 if all nodes are on it)"
            )
        if _is_own(master):
            host = master = host or master
        return replace(self, master=f"{master}:{port}", host=host or _address_towards(master))


def addresses_of_this_machine() -> list[str]:
    """NCCL may choose any of them."""
    addresses = (address for own in psutil.net_if_addrs().values() for address in own)
    hosts = (
        found.address.partition("%")[0] for found in addresses if found.family in (socket.AF_INET, socket.AF_INET6)
    )
    return [host for host in hosts if not _is_loopback(host)]


def _address(name: str, flag: str) -> str:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        raise ProgdiffError(f"{flag} {name}: this name has no address") from None


def _is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def _is_own(address: str) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((address, 0))
        except OSError:
            return False
    return True


def _address_towards(master: str) -> str:
    """Connecting a UDP socket only looks up the route."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((master, 1))
        except OSError:
            raise ProgdiffError(f"--master {master}: no route leads there from this machine") from None
        return str(probe.getsockname()[0])
