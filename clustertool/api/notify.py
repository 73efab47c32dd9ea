"""`doctor`'s lines on `notify`."""

from __future__ import annotations

from clustertool.config.notify import label_of
from clustertool.errors import ClusterToolError
from clustertool.model.check import FAILED, OK, WARNING, Check
from clustertool.model.text import counted, moment
from clustertool.providers.context import Context
from clustertool.supervisor import protocol as r
from clustertool.supervisor.notify.message import message_for_test
from clustertool.supervisor.notify.send import check_addresses, send_to_each
from clustertool.util.progress import progress

_TO_TEST = "fab doctor --notify"


def check_notify(context: Context, sends_test: bool) -> list[Check]:
    config = context.config
    if not config.notify.names:
        fix = "Add one, as in `notify: ntfy://my-topic`."
        return [Check("notify", FAILED, "the cluster file has no address", fix)] * sends_test
    try:
        known = context.hosting.secrets()
        check_addresses(config, known)
    except ClusterToolError as error:  # which the check of the files has told
        return [Check("notify", FAILED, f"no test was sent: {error}")] * sends_test
    try:
        if sends_test:
            return _send_test(context, {name: known[name] for name in config.notify.names})
        return _undelivered(context) or [_valid(len(config.notify.names))]
    except ClusterToolError as error:
        return [Check("notify", FAILED if sends_test else WARNING, str(error))]


def _valid(count: int) -> Check:
    verb = "is" if count == 1 else "are"
    return Check("notify", OK, f"{counted(count, 'address')} {verb} valid; to test: {_TO_TEST}")


def _undelivered(context: Context) -> list[Check]:
    if not context.is_launched:
        return []
    context.hosting.refresh()
    with context.store() as store:
        problems = store.delivery_problems()
    return [
        Check(
            "notify",
            WARNING,
            f"{one.address} has taken no message since {moment(one.since)}: {one.cause}",
            f"Check the address, then: {_TO_TEST}",
        )
        for one in problems
    ]


def _send_test(context: Context, addresses: dict[str, str]) -> list[Check]:
    progress.begin("sending a test message")
    known, is_on_master = context.state.read(), context.config.supervisor == "master"
    # One that was launched with no `notify` may be of a release that does not know the request.
    if known and known.launched and known.config.notify.names:
        problems = context.hosting.client.ask(r.SendTest(addresses))
        where, later = "the master" if known.config.supervisor == "master" else "this machine", ""
    else:
        problems = send_to_each(addresses, message_for_test(context.config))
        where, later = "this machine", "; after launch, it is sent from the master" * is_on_master
    fix = f"Check the address, and that {where} can reach it."
    return [
        Check("notify", FAILED, f"{label_of(name)} took no test from {where}: {problem}", fix)
        if problem
        else Check("notify", OK, f"{label_of(name)} took a test from {where}{later}")
        for name, problem in problems.items()
    ]
