"""Give the master its way to the nodes, check it, and take it away again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from clustertool.errors import LoginError, NodeError
from clustertool.model.check import Check
from clustertool.model.node import Node
from clustertool.nodes.cluster_key import folder
from clustertool.nodes.cluster_key.lines import KeysEditor, KeysFile, cluster_lines
from clustertool.nodes.cluster_key.probe import probe_from
from clustertool.nodes.cluster_key.problems import not_authorized, out_of_date
from clustertool.nodes.cluster_key.search import RouteSearch
from clustertool.ssh.link import Link
from clustertool.ssh.pool import Pool
from clustertool.ssh.routes import Route, Routes, key_folder, route_name
from clustertool.store.cluster_state import Deployment
from clustertool.util.fanout import fan_out

T = TypeVar("T")


class ClusterKey:
    """Each method is safe to repeat. What goes wrong on a node is returned by its name."""

    def __init__(self, pool: Pool, deployment: Deployment, master: Node) -> None:
        self._pool, self._master, self._nodes = pool, master, deployment.nodes
        self._config, self._label = deployment.config, deployment.label
        self._editor = KeysEditor(self._label, self._config.python)

    def authorize(self, nodes: list[Node]) -> dict[str, Check]:
        """Nodes that have a route keep it if they are not named, or if no new one is found."""
        search = RouteSearch(self._pool, self._config, self._editor, self._master)
        old = folder.read_routes(self._link(), self._label)
        is_new_master = old.master != search.master.hostname  # in a home that it shares
        try:
            search.run(nodes)
            others = _merged({} if is_new_master else old.others, search)
            public_key = folder.make_key(self._link(), self._label, is_new_master) if others else ""
            routes = Routes(
                master=search.master.hostname,
                public_key=public_key,
                login=search.master.login,
                own=tuple(route_name(node.target) for node in [self._master, *search.own]),
                others=others,
                problems={
                    route_name(node.target): f"{check.detail}. {check.fix}"
                    for node, check in search.problems.items()
                },
            )
            folder.write_routes(self._link(), self._label, routes)
        except BaseException:
            search.remove_probe()
            raise
        # The master too, which may have been another master's worker.
        edits = self._write_lines([*search.reached, *search.own], routes)
        problems = {
            node: not_authorized(error)
            for node in search.reached
            if isinstance(error := edits[node], NodeError)
        }
        return {node.name: check for node, check in (problems | search.problems).items()}

    def check(self, nodes: list[Node], is_launched: bool) -> dict[str, Check]:
        """What `authorize` would find, or would have to repair. It leaves nothing behind."""
        search = RouteSearch(self._pool, self._config, self._editor, self._master)
        try:
            search.run(nodes)
        finally:
            search.remove_probe()
        problems = search.problems
        if is_launched:
            problems = self._out_of_date(search.routes) | problems
        return {node.name: check for node, check in problems.items()}

    def remove_nodes(self, leaving: list[Node]) -> dict[str, str]:
        """In a home that they share with nodes that stay, the line stays for those alone."""
        names = {route_name(node.target) for node in leaving}
        try:
            old = folder.read_routes(self._link(), self._label)
            routes = replace(old, others={n: r for n, r in old.others.items() if n not in names})
            folder.write_routes(self._link(), self._label, routes)
        except NodeError as error:
            return self._leftovers(dict.fromkeys(leaving, error), Routes())
        files = {_keys_file(node, old) for node in leaving} - {""}
        sharing = [node for node in self._nodes if _keys_file(node, routes) in files]
        edits = self._write_lines([*leaving, *sharing, self._master], routes)
        left = self._leftovers(edits, old)
        return {node.name: left[node.name] for node in leaving if node.name in left}

    def revoke(self, nodes: list[Node]) -> dict[str, str]:
        """From the user's machine, or from the master, whose own access it ends."""
        # Every login comes first: in a shared home, the first removal locks the master out of all.
        logins = self._each([*nodes, self._master], lambda node, link: link)
        failed = {node: error for node, error in logins.items() if isinstance(error, NodeError)}
        routes, no_master = Routes(), str(failed.get(self._master, ""))
        if not no_master:
            with contextlib.suppress(NodeError):
                routes = folder.read_routes(self._link(), self._label)
        edits = self._write_lines([node for node in logins if node not in failed], Routes())
        left = self._leftovers({**edits, **failed}, routes)
        left.pop(self._master.name, None)  # it has no line of its own
        if problem := no_master or self.delete():
            left[self._master.name] = f"{key_folder(self._label)} may be left: {problem}"
        return left

    def delete(self) -> str:
        """The private key and the routes. Returns why they may still be there."""
        try:
            folder.delete(self._link(), self._label)
        except NodeError as error:
            return str(error)
        return ""

    def _out_of_date(self, found: dict[Node, Route]) -> dict[Node, Check]:
        stored = folder.read_routes(self._link(), self._label).others
        routes = {n: r for n in found if (r := stored.get(route_name(n.target)))}
        tried = probe_from(
            self._link(), list(routes.values()), key_folder(self._label), self._pool.connect_s
        )
        probes = dict(zip(routes, tried, strict=True))
        return {
            node: out_of_date(probes.get(node), route.source)
            for node, route in found.items()
            if node not in probes or not probes[node].source
        }

    def _write_lines(self, nodes: list[Node], routes: Routes) -> dict[Node, KeysFile | NodeError]:
        lines = cluster_lines(routes.others.values(), routes.public_key)

        def write(node: Node, link: Link) -> KeysFile:
            file = _keys_file(node, routes)
            return self._editor.replace(link, {file: lines[file]} if file else lines)

        return self._each(nodes, write)

    def _leftovers(self, edits: Mapping[Node, KeysFile | NodeError], old: Routes) -> dict[str, str]:
        """A node that failed is clean if another has edited the file that they share."""
        edited = {file.id for file in edits.values() if isinstance(file, KeysFile) and file.id}
        left = f"the line clustertool:{self._label} may be left in ~/.ssh/authorized_keys"
        return {
            node.name: f"{left}: {self._cause(error)}"
            for node, error in edits.items()
            if isinstance(error, NodeError) and _keys_file(node, old) not in edited
        }

    def _cause(self, error: NodeError) -> str:
        """A master that is refused advises `launch`, which would put the line back."""
        is_master_refused = self._pool.keyring.cluster and isinstance(error, LoginError)
        return "the master can no longer log in to check" if is_master_refused else str(error)

    def _each(
        self, nodes: list[Node], work: Callable[[Node, Link], T]
    ) -> dict[Node, T | NodeError]:
        nodes = list(dict.fromkeys(nodes))
        done = fan_out(
            lambda node: work(node, self._pool.link(node.target)), nodes, self._config.ssh.parallel
        )
        return dict(zip(nodes, done, strict=True))

    def _link(self) -> Link:
        return self._pool.link(self._master.target)


def _keys_file(node: Node, routes: Routes) -> str:
    route = routes.others.get(route_name(node.target))
    return route.keys_file if route else ""


def _merged(old: dict[str, Route], search: RouteSearch) -> dict[str, Route]:
    """A kept route takes the address that was just measured for its file, not an earlier one."""
    found = {route_name(node.target): route for node, route in search.routes.items()}
    replaced = {node.name for node in [*search.routes, *search.own]}
    sources: dict[str, list[str]] = {}
    for route in found.values():
        sources.setdefault(route.keys_file, []).append(route.source)
    kept = {}
    for name, route in old.items():
        if route.node not in replaced:
            now = sources.get(route.keys_file, [route.source])
            kept[name] = route if route.source in now else replace(route, source=now[0])
    return kept | found
