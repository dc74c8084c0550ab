"""From the address at which ranks meet to the network interface that leads there."""

import contextlib
import socket
from pathlib import Path

# Linux's request for an interface's IPv4 address, which it writes at bytes 20 to 24.
_SIOCGIFADDR = 0x8915


def resolve(addr: str) -> tuple[socket.AddressFamily, str]:
    """IPv4 if the name has both kinds, so that all ranks choose alike."""
    try:
        found = socket.getaddrinfo(addr, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"addr must be a host or an address, not {addr!r}: {error}") from None
    family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(place[0])


def interface_towards(family: socket.AddressFamily, host: str, port: int) -> str:
    with contextlib.suppress(OSError, ImportError):
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            # This only picks a route. Nothing is sent.
            probe.connect((host, port))
            own = socket.inet_pton(family, probe.getsockname()[0])
        names = _ipv4_interfaces() if family == socket.AF_INET else _ipv6_interfaces()
        if own in names:
            return names[own]
    raise ValueError(f"found no interface that leads to addr {host}: set GLOO_SOCKET_IFNAME")


def _ipv4_interfaces() -> dict[bytes, str]:
    import fcntl

    names = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(asker, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                names[answer[20:24]] = name
    return names


def _ipv6_interfaces() -> dict[bytes, str]:
    rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
    return {bytes.fromhex(row[0]): row[-1] for row in rows}
