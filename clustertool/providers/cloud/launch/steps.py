"""`launch` on a cloud. We start the master, and it starts the workers once the data is in."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, NodeError, UnreachableError
from clustertool.model.readiness import Readiness
from clustertool.model.sweeps import FINAL, Code
from clustertool.model.text import duration, paragraph
from clustertool.nodes import nfs
from clustertool.nodes.provision import MOUNTING
from clustertool.nodes.scripts import run_script
from clustertool.providers.base import OnReadiness
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.fleet.state import FleetNode
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.launch.first_launch import FirstLaunch, WayOut, launched_meanwhile
from clustertool.providers.cloud.launch.plan import CloudPlan
from clustertool.providers.cloud.launch.stages import readiness_of
from clustertool.providers.cloud.launch.start_master import POLL_S, MasterLauncher
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.backup.archive import STORE
from clustertool.providers.cloud.master.backup.signatures import sign
from clustertool.providers.cloud.master.backup.signers import known_signers, note_signer
from clustertool.providers.cloud.master.failover.bootstrap import MODULE, call_off_bootstrap
from clustertool.providers.cloud.master.failover.election import NOTICE_S
from clustertool.providers.inputs import check_inputs
from clustertool.providers.mount import with_sharing_checked
from clustertool.ssh import transfer
from clustertool.ssh.commands import remote_path
from clustertool.store import replica
from clustertool.store.cluster_state import Deployment
from clustertool.store.records import opened
from clustertool.supervisor.hosting.install import install_supervisor, supervisor_folder
from clustertool.supervisor.hosting.protocol import HandoverError, NoAnswerError, NoMasterError
from clustertool.supervisor.versions import NewerVersionError
from clustertool.util.waiting import rounds

DISCARD, TRUST = "discard", "trust"
SURVEY_S = 0.5
CLOUD_NOTICES_S = 10.0  # that an instance has gone, after its connection broke


class _MasterGoneError(Exception):
    pass


def launch(
    context: CloudContext,
    plan: CloudPlan,
    on_change: OnReadiness,
    wait_for_checks: bool,
    backup: str = "",
) -> list[Readiness]:
    """`backup` is what a new master does with one that fails its check: `discard` or `trust` it."""
    if plan.obstacle:
        raise ClusterToolError(f"{paragraph(plan.obstacle)}\nNothing was started.")
    files, account = check_inputs(context), context.account

    def launch_there(plan: CloudPlan) -> list[Readiness]:
        account.go_to(plan.spec.region)
        with context.state.locked():
            if plan.choices and account.is_launched:
                raise launched_meanwhile(context)
            code = context.hosting.snapshots.take(context.config, files, None)
            way_out = WayOut(context, plan)
            with way_out.on_refusal():
                master = MasterLauncher(context, plan.spec, launched=True, spent=plan.spent)
        steps = _Launch(context, master, code, on_change, wait_for_checks, backup, way_out)
        return steps.run(plan.nodes)

    if plan.choices:
        return FirstLaunch(context, on_change).run(plan, launch_there)
    return launch_there(plan)


class _Launch:
    def __init__(
        self,
        context: CloudContext,
        master: MasterLauncher,
        code: Code,
        on_change: OnReadiness,
        checks: bool,
        backup: str,
        way_out: WayOut,
    ) -> None:
        self._backup, self._way_out = backup, way_out
        self._context, self._master, self._code = context, master, code
        self._on_change, self._waits_for_checks = on_change, checks
        self._shown: dict[str, Readiness] = {}
        self._since: dict[object, float] = {}
        self._master_node = FleetNode(0)

    def run(self, names: list[str]) -> list[Readiness]:
        context = self._context
        for name in names:
            self._show(Readiness(name, "waits for the master", settled=False))
        while True:
            try:
                with context.state.locked():
                    if not context.account.is_launched:
                        raise ClusterToolError(f"`{context.config.name}` was shut down meanwhile.")
                    with self._way_out.on_refusal():
                        machine = self._master.wait_for_master(self._show_master)
                    self._way_out.note_master()
                    with self._unless_gone(machine):
                        self._hand_over(machine)
                with self._unless_gone(machine):
                    nodes = self._wait(machine)
                return with_sharing_checked(context, nodes, context.nodes)
            except _MasterGoneError:  # the fleet reconciler counts these, and gives up after a few
                continue

    @contextlib.contextmanager
    def _unless_gone(self, machine: CloudInstance) -> Iterator[None]:
        try:
            yield
        except ClusterToolError as error:
            is_silent = isinstance(error, UnreachableError | NoAnswerError | NoMasterError)
            for _ in rounds(CLOUD_NOTICES_S if is_silent else 0):
                self._check_master(machine)
            orphan_s = duration(self._master.spec.limits.orphan_after_s)
            raise ClusterToolError(
                f"{'master: ' * isinstance(error, NodeError)}{error}\n"
                f"The master, {machine.id}, still runs and bills; without a supervisor it powers "
                f"off within {orphan_s}. To go on: fab launch. To stop: fab shutdown"
            ) from None

    def _check_master(self, machine: CloudInstance) -> None:
        self._master_node = self._master.look()
        if not self._master_node.machine or self._master_node.machine.id != machine.id:
            ledger = self._context.account.secret_store.ledger()
            if ledger and ledger.stopped and ledger.heard_at > machine.launched:
                raise ClusterToolError(f"The cluster has shut itself down: {ledger.stopped}.")
            raise _MasterGoneError

    def _hand_over(self, machine: CloudInstance) -> None:
        context, config = self._context, self._context.config
        context.hosting.send_secrets()
        last = self._last_deployment(machine)
        with contextlib.nullcontext() if last else self._master.kept_alive(machine):
            agent = context.hosting.master_agent()
            if machine.succeeds:
                self._show_master(self._master_node, f"taking over from {machine.succeeds}")
                call_off_bootstrap(agent.link, config.timeouts.launch_s)
            self._show_master(self._master_node, MOUNTING)
            nfs.mount(agent.link, context.deployment(), agent.node, may_cover=True)
            self._show_master(self._master_node, "installing the supervisor", mounted=True)
            install_supervisor(agent.link, f"{MODULE} {config.provider}", config.timeouts.launch_s)
            deployment = context.hosting.next_deployment(self._code, last, update_data=True)
            context.hosting.send_files(
                deployment, lambda stage: self._show_master(self._master_node, stage, True)
            )
            self._send_older_snapshots()
            # Both before the key signs anything and after: a backup that is not signed yet must
            # not come to be refused, nor one that is signed with a key that is not on record.
            if signers := known_signers(context.account):
                note_signer(context.account)
            if not last:
                self._seed_backup(deployment)
        self._deploy(machine, deployment, None if self._backup == TRUST else signers)
        note_signer(context.account)
        context.state.write(deployment)
        context.master.final.void()

    def _deploy(
        self, machine: CloudInstance, deployment: Deployment, signers: tuple[str, ...] | None
    ) -> None:
        """A new master takes its settings only once the last one is known to be gone."""
        master, request = (
            self._context.hosting.client,
            q.CloudDeploy(deployment, machine, self._master.spec, signers),
        )
        for _ in rounds(self._master.spec.boot_s + NOTICE_S, longest_pause_s=2):
            try:
                return master.ask(request)
            except HandoverError as error:
                self._check_master(machine)
                self._show_master(self._master_node, error.stage, mounted=True)
                self._context.use_master(machine)
        return master.ask(request)

    def _last_deployment(self, machine: CloudInstance) -> Deployment | None:
        """None if no supervisor has been given one yet, or none of this version answers."""
        try:
            return self._context.hosting.deployed()
        except NewerVersionError:  # ours could not read its store
            raise
        except ClusterToolError:
            self._context.use_master(machine)
            return None

    def _send_older_snapshots(self) -> None:
        """Of the sweeps that can still run, in case the master has had to refuse a file of one."""
        context = self._context
        with opened(context.state.store) as store:
            codes = [s.code for s in store.sweeps() if store.counts(s.name).keys() - set(FINAL)]
        if codes := [code for code in codes if context.hosting.snapshots.is_whole(code)]:
            context.hosting.send_snapshots(codes)

    def _seed_backup(self, deployment: Deployment) -> None:
        """New storage gets the sweeps that this machine knows, or they would vanish from it."""
        context, path = self._context, f"{supervisor_folder(deployment)}/{STORE}"
        with opened(context.state.store) as store:
            codes = [sweep.code for sweep in store.sweeps()]
        link = context.hosting.master_agent().link
        if self._backup == DISCARD:
            aside = remote_path(f"{path}.discarded-{int(time.time())}")
            text = f"[ ! -e {remote_path(path)} ] || mv {remote_path(path)} {aside}"
            run_script(link, text, "set the backup aside")
        if codes and not run_script(link, f"[ ! -e {remote_path(path)} ] || echo yes", "look"):
            context.hosting.send_snapshots(
                [code for code in codes if context.hosting.snapshots.is_whole(code)]
            )
            with tempfile.TemporaryDirectory() as folder:
                replica.copy_whole(context.state.store, Path(folder, STORE))
                sign(Path(folder, STORE), context.account.keys().signing_key)
                transfer.put(link, Path(folder, STORE), path)

    def _wait(self, machine: CloudInstance) -> list[Readiness]:
        check_at = 0.0
        while True:
            if not self._master_node.checked and time.monotonic() >= check_at:
                self._check_master(machine)
                check_at = time.monotonic() + 2 * POLL_S
            survey = self._context.survey()
            if survey.closing:
                raise ClusterToolError(survey.closing_text)
            if survey.succession:  # go on with the successor, as soon as there is one
                self._check_master(machine)
            self._way_out.check_workers(survey.workers)
            kept = {node.node: node for node in survey.nodes}
            master = self._readiness(self._master_node, kept)
            nodes = [master, *(self._readiness(rented, kept) for rented in survey.workers)]
            hindrance = ""
            if kept and not survey.staged and master.settled and not kept["master"].ready:
                hindrance = "not started, because the master has no storage or data for it"
            elif survey.problem and self._has_lasted(survey.problem, self._master.spec.boot_s / 10):
                hindrance = f"the master cannot manage the workers: {survey.problem}"
                nodes[0] = replace(master, stage=hindrance, settled=True, ready=False)
            if hindrance:
                nodes[1:] = [
                    n if n.settled else replace(n, stage=hindrance, settled=True) for n in nodes[1:]
                ]
            for name in self._shown.keys() - {node.node for node in nodes}:
                self._show(Readiness(name, "removed", removed=True))
            for node in nodes:
                self._show(node)
            # With a problem, a worker that was to go may still run.
            if all(node.settled for node in nodes) and (hindrance or not survey.problem):
                return nodes
            time.sleep(SURVEY_S)

    def _readiness(self, rented: FleetNode, kept: dict[str, Readiness]) -> Readiness:
        timeouts, machine = self._context.config.timeouts, rented.machine
        is_overdue = bool(machine and time.time() - machine.launched > timeouts.launch_s)
        node = kept.get(machine.name) if machine else None
        # It may have been reclaimed, which the cloud tells us a little later.
        if node and not node.connected and not self._has_lasted(machine, timeouts.node_lost_s):
            node = replace(node, settled=False)
        return readiness_of(rented, node, is_overdue if self._waits_for_checks else None)

    def _has_lasted(self, what: object, limit_s: float) -> bool:
        return time.monotonic() - self._since.setdefault(what, time.monotonic()) > limit_s

    def _show_master(self, rented: FleetNode, stage: str = "", mounted: bool = False) -> None:
        self._master_node = rented
        node = Readiness("master", stage, settled=False, mounted=mounted) if stage else None
        self._show(readiness_of(rented, node, None))

    def _show(self, node: Readiness) -> None:
        if self._shown.get(node.node) != node:
            self._shown[node.node] = node
            self._on_change(node)
