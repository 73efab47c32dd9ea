"""This node's IPv4 addresses, and which of them suit traffic between nodes."""

from __future__ import annotations

import ctypes
import ipaddress
import os
import re
import socket
import sys
from ipaddress import IPv4Interface
from typing import Dict, Mapping

_VIRTUAL = re.compile(r"docker|br-|virbr|veth|cni|flannel|lxcbr|lxdbr")
INTERFACE_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")

Interfaces = Dict[IPv4Interface, str]  # the name, by address


class _Entry(ctypes.Structure):
    """The start of `struct ifaddrs`."""


_Entry._fields_ = [
    ("next", ctypes.POINTER(_Entry)),
    ("name", ctypes.c_char_p),
    ("flags", ctypes.c_uint),
    ("address", ctypes.POINTER(ctypes.c_ubyte * 8)),
    ("mask", ctypes.POINTER(ctypes.c_ubyte * 8)),
]
_IS_UP = 1


def read_interfaces() -> Interfaces:
    """From the C library, since containers often lack `ip`."""
    libc, first = ctypes.CDLL(None), ctypes.POINTER(_Entry)()
    if libc.getifaddrs(ctypes.byref(first)):
        return {}
    found, pointer = {}, first
    while pointer:
        entry = pointer.contents
        if entry.address and entry.mask and entry.flags & _IS_UP:
            raw = bytes(entry.address.contents)
            # BSD has a length before the family.
            family = raw[1] if sys.platform == "darwin" else int.from_bytes(raw[:2], sys.byteorder)
            if family == socket.AF_INET:
                prefix = bin(int.from_bytes(bytes(entry.mask.contents)[4:], "big")).count("1")
                found[IPv4Interface((raw[4:], prefix))] = entry.name.decode(errors="replace")
        pointer = entry.next
    libc.freeifaddrs(first)
    return found


def real_addresses(interfaces: Interfaces) -> list[str]:
    """The address that SSH came in on, then those of the real interfaces."""
    return os.environ.get("SSH_CONNECTION", "").split()[2:3] + [
        str(one.ip)
        for one, name in interfaces.items()
        if not (one.is_loopback or _VIRTUAL.match(name))
    ]


def offered(interfaces: Interfaces, env: Mapping[str, str]) -> list[str]:
    """Where the other nodes may reach this one, the best first."""
    for variable in INTERFACE_VARIABLES:
        # As NCCL reads it: a list of prefixes, or after `=` of whole names.
        text = env.get(variable, "")
        is_prefix = variable.startswith("NCCL") and not text.startswith("=")
        for wanted in () if text.startswith("^") else filter(None, text.lstrip("=").split(",")):
            if named := [
                str(one.ip)
                for one, name in interfaces.items()
                if name == wanted or (is_prefix and name.startswith(wanted))
            ]:
                return named
    own = {str(one.ip): one.ip for one in interfaces if not (one.is_loopback or one.is_link_local)}
    usable = dict.fromkeys(text for text in real_addresses(interfaces) if text in own)
    return sorted(usable, key=lambda text: not own[text].is_private) or ["127.0.0.1"]


def nearest_first(addresses: list[str], interfaces: Interfaces) -> list[str]:
    """Private ones before public ones, and of each, those on a network of ours first."""

    def distance(text: str) -> tuple[bool, bool]:
        address = ipaddress.ip_address(text)
        return not address.is_private, not any(address in one.network for one in interfaces)

    return sorted(addresses, key=distance)


def interface_of(address: str, interfaces: Interfaces) -> str:
    return next((name for one, name in interfaces.items() if str(one.ip) == address), "")
