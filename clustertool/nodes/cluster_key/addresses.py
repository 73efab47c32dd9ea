"""Where a master may find a node, and from where that node is to let it in. No I/O."""

from __future__ import annotations

import ipaddress

from clustertool.nodes.cluster_key.survey import Host

MAX_CANDIDATES = 8  # they are tried at once, and sshd drops connections past 10


def candidates(node: Host, master: Host) -> list[tuple[str, int]]:
    """Names and ports, the likeliest first."""
    port = node.entered_at[1]
    addresses = sorted(node.addresses, key=lambda one: -_bits_in_common(one, master.addresses))
    found = [node.entered_at, *((host, port) for host in (node.hostname, *addresses))]
    if node.machine != master.machine:
        # Such as Docker's bridge, which has one address on every machine.
        found = [one for one in found if one[0] not in master.addresses and not _is_local(one[0])]
    found = [one for one in found if one[0] and one[0] not in node.temporary]
    if _is_local(node.configured[0]):  # a forwarded port, which is rarely on the master too
        return list(dict.fromkeys([*found[: MAX_CANDIDATES - 1], node.configured]))
    return list(dict.fromkeys([node.configured, *found]))[:MAX_CANDIDATES]


def source_pattern(seen: str, master: Host) -> str:
    """For `from=`. A temporary IPv6 address would expire overnight, so its network stands in."""
    return str(ipaddress.ip_interface(f"{seen}/64").network) if seen in master.temporary else seen


def _is_local(host: str) -> bool:
    address = _parsed(host)
    return address.is_loopback or address.is_link_local if address else host == "localhost"


def _bits_in_common(address: str, others: tuple[str, ...]) -> int:
    """For IPv4, which so comes before IPv6."""
    own = _parsed(address)
    if not own or own.version != 4:
        return -1
    alike = [other for other in map(_parsed, others) if other and other.version == 4]
    return max((32 - (int(own) ^ int(other)).bit_length() for other in alike), default=0)


def _parsed(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
