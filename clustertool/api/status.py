"""`status`: of one sweep, and of the cluster."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from clustertool.api import news
from clustertool.api.lookup import sweep_record
from clustertool.errors import ClusterToolError
from clustertool.model.cost import Cost
from clustertool.model.sweep_names import address_of
from clustertool.model.sweeps import (
    SweepRecord,
    SweepStage,
    TrialState,
)
from clustertool.providers.base import Provider
from clustertool.providers.context import Context
from clustertool.results.advice import Advice
from clustertool.results.lineage import by_trial
from clustertool.results.status import ClusterStatus, SweepStatus
from clustertool.results.warnings import ranking_warnings
from clustertool.scheduler.retries import is_own_failure
from clustertool.scheduler.wait_reasons import WaitStatus
from clustertool.store.records import Store
from clustertool.supervisor import protocol as r
from clustertool.supervisor.client import NotLaunchedError
from clustertool.util.fanout import fan_out

WARNED_OF = 300  # trials of each state that `status` looks at; `results` looks at all


def cluster_status(provider: Provider, sweep: str | None, again: bool = False) -> ClusterStatus:
    context, config = provider.context, provider.context.config
    provider.look_for_relaunch()
    stale, last = context.hosting.staleness(), news.last_look(context, again)

    def sweep_statuses() -> list[SweepStatus]:
        names = [sweep] if sweep else _unfinished_and_latest(context)
        return [sweep_status(context, name, history=True) for name in names]

    def bill() -> tuple[Cost | None, str]:
        try:
            is_billed = config.capabilities.rents_nodes and context.is_launched
            return provider.cost() if is_billed else None, ""
        except ClusterToolError as error:  # credentials expire, while SSH still works
            return None, str(error)

    # Side by side, since an inspection is mostly a wait for the nodes to take their sample.
    parts: list[Callable[[], object]] = [
        lambda: context.statuses(provider.nodes()),
        sweep_statuses,
        bill,
        lambda: news.sweeps_news(provider, sweep, last),
    ]
    logins = msgspec.json.encode(context.pool.keyring.credentials)
    answers: list[Any] = fan_out(lambda part: part(), parts, len(parts))
    for error in (answer for answer in answers if isinstance(answer, Exception)):
        raise error
    nodes, sweeps, (cost, cost_error), of_sweeps = answers
    has_new_login = msgspec.json.encode(context.pool.keyring.credentials) != logins
    if has_new_login and any(status.waiting_for for status in sweeps):
        sweeps = sweep_statuses()  # hands the supervisor a key that was unlocked meanwhile
    with context.store() as store:
        undelivered = store.delivery_problems()
    return ClusterStatus(
        name=config.name,
        provider=config.provider,
        launched=context.is_launched,
        nodes=nodes,
        missing=provider.missing_nodes(),
        scaling=provider.scaling_status(),
        sweeps=sweeps,
        cost=cost,
        cost_error=cost_error,
        stale=stale,
        news=news.with_cluster_news(context, of_sweeps, sweep, last, cost),
        notify=undelivered,
    )


def _unfinished_and_latest(context: Context) -> list[str]:
    with context.store() as store:
        names, unfinished = [sweep.name for sweep in store.sweeps()], store.unfinished()
    return [name for name in names if name in unfinished or name == names[-1]]


def sweep_status(context: Context, name: str, history: bool) -> SweepStatus:
    context.hosting.refresh()
    status = _stored_status(context, name, False)
    if not (status.goes_on or status.shuts_down):
        return _stored_status(context, name, True) if history else status
    try:
        progress = context.hosting.client.ask(r.GetProgress(name))
    except NotLaunchedError as error:
        progress = WaitStatus("", [str(error)], stuck=True)
    except ClusterToolError:
        if status.goes_on:  # else it is only shutting down
            raise
        return _stored_status(context, name, True) if history else status
    context.hosting.refresh()  # again, so that a replica is no older than that answer
    status = _stored_status(context, name, history)
    if not status.goes_on:
        return status
    advice = advice_for(context, name) if history and progress.paused else []
    return replace(status, **asdict(progress), advice=advice)


def advice_for(context: Context, name: str) -> list[Advice]:
    from clustertool.api.advice import advise

    with context.store() as store:
        failed = store.results(name, state=TrialState.FAILED)
        last = [tries[-1] for tries in by_trial(store.attempts(name)).values()] if failed else []
    ends = {one.trial: one.end for one in last if one.end and is_own_failure(one, one.end)}
    own = [(result, ends[result.trial]) for result in failed if result.trial in ends]
    return advise(context.config, sweep_record(context, name).plan, own)


def _stored_status(context: Context, name: str, history: bool) -> SweepStatus:
    with context.store() as store:
        # In this order, since the last trial's end is what makes the hooks due.
        counts = store.counts(name)
        known = store.sweeps()
        record = next(sweep for sweep in known if sweep.name == name)
        ending = record.ending
        return SweepStatus(
            name,
            counts,
            store.results(name, state=TrialState.RUNNING),
            finishing=ending.stage is SweepStage.HOOKS,
            hook_failures=list(dict.fromkeys(ending.failures.values())),
            shuts_down=ending.shuts_down,
            eventful=store.results(name, eventful=True) if history else [],
            warnings=_warnings(store, record, counts) if history else [],
            search_ended=record.search.ended,
            address=address_of(name, known),
        )


def _warnings(store: Store, sweep: SweepRecord, counts: dict[TrialState, int]) -> list[str]:
    states = [state for state in counts if state is not TrialState.QUEUED and sweep.plan.metric]
    some = [t for state in states for t in store.results(sweep.name, state=state, limit=WARNED_OF)]
    lead = "among its first trials, " * any(counts[state] > WARNED_OF for state in states)
    found = ranking_warnings(store.address(sweep.name), sweep.plan.metric, some)
    return [lead + text for text in found.values()]
