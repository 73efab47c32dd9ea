"""Give the master its way to the nodes, check it, and take it away again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from clustertool.errors import NodeError
from clustertool.model.check import Check
from clustertool.model.node import Node
from clustertool.nodes.cluster_key import folder
from clustertool.nodes.cluster_key.lines import KeysEditor, cluster_lines
from clustertool.nodes.cluster_key.probe import probe_from
from clustertool.nodes.cluster_key.problems import not_authorized, out_of_date
from clustertool.nodes.cluster_key.search import RouteSearch
from clustertool.ssh.link import Link
from clustertool.ssh.pool import Pool
from clustertool.ssh.routes import Route, Routes, key_folder, route_name
from clustertool.store.cluster_state import Deployment
from clustertool.util.fanout import fan_out


class ClusterKey:
    """Each method is safe to repeat. What goes wrong on a node is returned by its name."""

    def __init__(self, pool: Pool, deployment: Deployment, master: Node) -> None:
        self._pool, self._master = pool, master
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
        failures = self._write_lines([*search.reached, *search.own], routes)
        problems = {n: not_authorized(e) for n, e in failures.items() if n not in search.own}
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
            return {node.name: f"{self._leftover()}: master: {error}" for node in leaving}
        failures = self._write_lines(leaving, routes)
        return {node.name: f"{self._leftover()}: {error}" for node, error in failures.items()}

    def revoke(self, nodes: list[Node]) -> dict[str, str]:
        """From the user's machine, or from the master, whose own access it ends."""
        # Every login comes first: in a shared home, the first removal locks the master out of all.
        failures = self._each([*dict.fromkeys([*nodes, self._master])], lambda node, link: None)
        routes, no_master = Routes(), str(failures.get(self._master, ""))
        if not no_master:
            with contextlib.suppress(NodeError):
                routes = folder.read_routes(self._link(), self._label)
        failures |= self._write_lines([n for n in nodes if n not in failures], Routes())
        files = {n: r.keys_file for n in nodes if (r := routes.others.get(route_name(n.target)))}
        clean = {file for node, file in files.items() if node not in failures}
        leftovers = {
            node.name: f"{self._leftover()}: {error}"
            for node, error in failures.items()
            if files.get(node) not in clean and node.name != self._master.name
        }
        if problem := no_master or self.delete():
            leftovers[self._master.name] = f"{key_folder(self._label)} may be left: {problem}"
        return leftovers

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

    def _write_lines(self, nodes: list[Node], routes: Routes) -> dict[Node, NodeError]:
        lines = cluster_lines(routes.others.values(), routes.public_key)

        def write(node: Node, link: Link) -> None:
            route = routes.others.get(route_name(node.target))
            self._editor.replace(
                link, {route.keys_file: lines[route.keys_file]} if route else lines
            )

        return self._each(nodes, write)

    def _each(self, nodes: list[Node], work: Callable[[Node, Link], None]) -> dict[Node, NodeError]:
        done = fan_out(
            lambda node: work(node, self._pool.link(node.target)), nodes, self._config.ssh.parallel
        )
        return {node: error for node, error in zip(nodes, done, strict=True) if error}

    def _link(self) -> Link:
        return self._pool.link(self._master.target)

    def _leftover(self) -> str:
        return f"the line clustertool:{self._label} may be left in ~/.ssh/authorized_keys"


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
