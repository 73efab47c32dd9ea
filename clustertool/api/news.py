"""What has happened since the user last looked. The caller has refreshed the store."""

from __future__ import annotations

import time

from msgspec.structs import asdict, replace

from clustertool.errors import ClusterToolError
from clustertool.model.cluster_events import EventKind
from clustertool.model.cost import Cost
from clustertool.model.sweep_names import address_of
from clustertool.model.sweeps import SweepRecord, TrialState
from clustertool.providers.base import Provider
from clustertool.providers.context import Context
from clustertool.results import news as n
from clustertool.results.advice import Advice
from clustertool.results.news import (
    FailureNews,
    Look,
    News,
    Outcome,
    SeenSweep,
    SweepChanges,
    SweepNews,
)
from clustertool.results.troubles import Failures
from clustertool.store.records import Store
from clustertool.store.seen import OutcomeCache, read_seen, remember

ADVISED_CAUSES = 3


def last_look(context: Context, again: bool) -> Look:
    seen = read_seen(context.state)
    return seen.before if again else seen.latest


def sweeps_news(provider: Provider, only: str | None, last: Look) -> News:
    """Of all sweeps, or of one."""
    with provider.context.store() as store:
        known, changed = store.sweeps(), _changed(store, only, last)
    cut_short = [
        (sweep.name, one) for sweep, _, changes in changed for one in changes.interruptions
    ]
    outcomes = OutcomeCache(provider.context.state)
    sweeps = [
        _sweep_news(provider, sweep, address_of(sweep.name, known), counts, changes, outcomes)
        for sweep, counts, changes in changed
        if changes.is_worth_telling
    ]
    outcomes.save()
    return News(
        since=last.at,
        sweeps=sweeps,
        interruptions=n.summed_up(cut_short),
        look=Look(None if only else time.time(), _seen_in(changed)),
    )


def with_cluster_news(
    context: Context, news: News, only: str | None, last: Look, cost: Cost | None
) -> News:
    """A look at one sweep is told of the cluster too, but leaves that for the next whole look."""
    with context.store() as store:
        events = n.with_own_shutdown(n.announced(event for _, event in store.events()), cost)
    events = [e for e in events if e.key not in last.events and (not only or e.sweep in ("", only))]
    masters = set(cost.reclaimed_masters if cost else ()) - last.events
    shown = {e.key for e in events if e.sweep or not only} | (set() if only else masters)
    reclaimed = [e.node for e in events if e.kind is EventKind.RECLAIMED]
    return replace(
        news,
        interruptions=n.with_reclaims(news.interruptions, reclaimed),
        events=[e for e in events if e.kind is not EventKind.RECLAIMED],
        masters_reclaimed=len(masters),
        spent_usd=cost.spent_usd if cost else None,
        on_demand_usd=cost.on_demand_usd if cost else None,
        look=replace(news.look, events=frozenset(shown)),
    )


def mark_seen(context: Context, news: News) -> bool:
    return remember(context.state, news.look, bool(news))


def mark_followed(context: Context, name: str) -> bool:
    """Whoever has followed it to its end, or to a pause, has seen all that it has to tell."""
    with context.store() as store:
        changed = _changed(store, name, read_seen(context.state).latest)
        events = n.announced(event for _, event in store.events() if event.sweep == name)
    look = Look(None, _seen_in(changed), frozenset(event.key for event in events))
    return remember(context.state, look, had_news=False)


_Changed = list[tuple[SweepRecord, dict[TrialState, int], SweepChanges]]


def _changed(store: Store, only: str | None, last: Look) -> _Changed:
    found = []
    for sweep in (one for one in store.sweeps() if only in (None, one.name)):
        # The mark first: whatever happens during the other reads then changes the version.
        seen, progress = (
            last.sweeps.get(n.key_of(sweep), SeenSweep()),
            store.progress_mark(sweep.name),
        )
        if seen.version != n.version_of(sweep, progress):
            counts, troubles = store.counts(sweep.name), store.troubles(sweep.name)
            found.append((sweep, counts, n.changes_of(sweep, counts, progress, troubles, seen)))
    return found


def _seen_in(changed: _Changed) -> dict[str, SeenSweep]:
    return {n.key_of(sweep): changes.seen for sweep, _, changes in changed}


def _sweep_news(
    provider: Provider,
    sweep: SweepRecord,
    address: str,
    counts: dict[TrialState, int],
    changes: SweepChanges,
    outcomes: OutcomeCache,
) -> SweepNews:
    context = provider.context
    news = SweepNews(
        name=sweep.name,
        address=address,
        counts=counts,
        ended=changes.has_ended,
        paused="" if changes.has_ended else sweep.paused,
        failures=[
            FailureNews(one.state, one.cause, one.count, one.trial, advice)
            for place, one in enumerate(changes.failures)
            for advice in [_advice(context, sweep, one) if place < ADVISED_CAUSES else None]
        ],
        hook_failures=list(dict.fromkeys(sweep.ending.failures.values())),
    )
    if not changes.has_ended:
        return news
    return replace(news, **asdict(_outcome(provider, sweep, address, outcomes)))


def _outcome(provider: Provider, sweep: SweepRecord, address: str, cache: OutcomeCache) -> Outcome:
    with provider.context.store() as store:
        source = f"{address} {store.revision(sweep)}"
        if known := cache.get(sweep.name, source):
            return known
        is_stale = any(store.stale(sweep.name))
    if is_stale:  # as `results` does first, or the two could name different winners
        from clustertool.api import metrics

        try:
            metrics.read_again(provider, sweep, set())
        except ClusterToolError as error:
            return Outcome(None, f"Its logs could not be read again: {error}")
    with provider.context.store() as store:
        outcome = n.outcome_of(store.ranking(sweep.name))
    if not is_stale:  # else a log that was out of reach may be read the next time
        cache.put(sweep.name, source, outcome)
    return outcome


def _advice(context: Context, sweep: SweepRecord, failures: Failures) -> Advice | None:
    if not (failures.end and sweep.plan.command.text):  # final results come without the command
        return None
    from clustertool.api.advice import advise

    with context.store() as store:
        examples = [(one, failures.end) for one in store.results(sweep.name, failures.trial)]
    return next(iter(advise(context.config, sweep.plan, examples)), None)
