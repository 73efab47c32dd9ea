"""Find a way from the master to each node, and measure the address that the node then sees."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import NodeError
from clustertool.model.check import Check
from clustertool.model.node import Node
from clustertool.nodes.cluster_key.addresses import candidates, source_pattern
from clustertool.nodes.cluster_key.lines import KeysEditor, KeysFile, probe_line
from clustertool.nodes.cluster_key.probe import Probe, probe_with_key
from clustertool.nodes.cluster_key.problems import no_route, not_authorized
from clustertool.nodes.cluster_key.survey import Host, survey
from clustertool.ssh.pool import Pool
from clustertool.ssh.routes import Route
from clustertool.util.fanout import fan_out

T = TypeVar("T")


class RouteSearch:
    """It logs in with a key made for the moment, whose line can do nothing but report."""

    def __init__(self, pool: Pool, config: ClusterConfig, editor: KeysEditor, master: Node) -> None:
        self._pool, self._config, self._editor, self._master = pool, config, editor, master
        self._probe_id = f"{int(time.time())}_{secrets.token_hex(4)}"
        self.master = self._survey(master)
        self.own: list[Node] = []  # that are the master itself
        self.reached: list[Node] = []  # from here, so they may have the probe's line
        self.routes: dict[Node, Route] = {}
        self.problems: dict[Node, Check] = {}

    def run(self, nodes: list[Node]) -> None:
        # Not asked again: behind one name, a second login may reach another machine.
        hosts = self._each(nodes, lambda n: self.master if self._is_master(n) else self._survey(n))
        self.own = [node for node, host in hosts.items() if host.is_same_login(self.master)]
        self.reached = [node for node in hosts if node not in self.own]
        private_key, public_key = _new_key()
        line = probe_line(public_key)
        files = self._each(
            self.reached,
            lambda node: self._editor.add_probe(self._pool.link(node.target), self._probe_id, line),
        )
        ways = {node: self._ways(node, hosts[node], file) for node, file in files.items()}
        probes = self._try({node: routes[:1] for node, routes in ways.items()}, private_key)
        # After a refusal, more tries would only get the master banned.
        again = {
            node: ways[node][1:]
            for node, (first,) in probes.items()
            if first.machine != hosts[node].machine and not first.is_refused
        }
        for node, more in self._try(again, private_key).items():
            probes[node] += more
        for node, tried in probes.items():
            if good := next((one for one in tried if one.machine == hosts[node].machine), None):
                source = source_pattern(good.source, self.master)
                self.routes[node] = replace(good.route, source=source)
            else:
                self.problems[node] = no_route(tried, files[node])

    def remove_probe(self) -> None:
        self._each(
            self.reached,
            lambda node: self._editor.remove_probe(self._pool.link(node.target), self._probe_id),
        )

    def _survey(self, node: Node) -> Host:
        link = self._pool.link(node.target)  # first: it may record the host's key
        return survey(link, self._pool.settings(node.target), self._is_master(node))

    def _is_master(self, node: Node) -> bool:
        return node.name == self._master.name

    def _ways(self, node: Node, host: Host, file: KeysFile) -> list[Route]:
        return [
            Route(
                node=node.name,
                host=name,
                port=port,
                user=host.user,
                alias=host.alias,
                host_keys=host.host_keys,
                hostname=host.hostname,
                keys_file=file.id,
            )
            for name, port in candidates(host, self.master)
        ]

    def _try(self, ways: dict[Node, list[Route]], key: str) -> dict[Node, list[Probe]]:
        every = [route for routes in ways.values() for route in routes]
        link = self._pool.link(self._master.target)
        probes = iter(probe_with_key(link, every, key, self._pool.connect_s))
        return {node: [next(probes) for _ in routes] for node, routes in ways.items()}

    def _each(self, nodes: list[Node], work: Callable[[Node], T]) -> dict[Node, T]:
        done: dict[Node, T] = {}
        for node, one in zip(nodes, fan_out(work, nodes, self._config.ssh.parallel), strict=True):
            if isinstance(one, NodeError):
                self.problems.setdefault(node, not_authorized(one))
            else:
                done[node] = one
        return done


def _new_key() -> tuple[str, str]:
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(
        formats.Encoding.PEM, formats.PrivateFormat.OpenSSH, formats.NoEncryption()
    )
    public = key.public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    return private.decode(), public.decode()
