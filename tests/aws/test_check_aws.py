"""`check-aws`, on the stand-in: a sound account, one that differs, and interruptions."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from clustertool import AwsCheck
from clustertool.providers.aws.check.probes import BALLAST_MIB
from clustertool.providers.aws.resources.policies import user_policy
from tests.cloud.environment import ACCOUNT
from tests.support.aws_launch import MASTER, Background, changes
from tests.support.helpers import Terminal, said, wait_until

pytestmark = pytest.mark.timeout(900)

CHECK = ("check-aws", "--region", "us-west-2", "--output", "report.md")


def results(project):
    """By name, from the report's file, which must give nothing away."""
    text = (project.folder / "report.md").read_text()
    private = rf"{ACCOUNT}|arn:|alice|\d+\.\d+\.\d+\.\d+|{re.escape(str(project.folder.parent))}"
    assert not re.search(private, text), text
    rows = re.findall(r"(?m)^\| ([a-z ]+) \| `(.+?)` \| .+? \| (.*) \| .* \|$", text)
    return {name: (result, seen) for result, name, seen in rows}


def named(project, result):
    return {name for name, found in results(project).items() if found[0] == result}


def assert_nothing_is_left(cloud, project):
    assert cloud.leftovers() == {}
    assert list(project.state.glob("c*/*")) == []


def pause_at(cloud, operation):
    """The next such call that succeeds is answered only once the second event is set."""
    reached, go_on = threading.Event(), threading.Event()

    def pause(call):
        if not (call.error or reached.is_set()):
            reached.set()
            go_on.wait(120)

    cloud.after(operation, pause)
    return reached, go_on


def test_on_a_sound_account_all_holds_and_nothing_is_left(cloud, project):
    cloud.restrict("alice", user_policy())
    cloud.set_quota(5, "standard")  # a new account's
    with ThreadPoolExecutor() as pool:
        check = pool.submit(project.json, *CHECK, "--yes")
        wait_until(lambda: check.done() or list(cloud.efs_folder("").glob("*/*/ballast")), 600)
        if not check.done():  # the stand-in's mounts have no counters of their own
            (master,) = cloud.instances(tags=MASTER)
            cloud.host(master["InstanceId"]).move_on_efs(written_mib=BALLAST_MIB)
        report = check.result()
    assert {finding["result"] for finding in report["findings"]} == {"held"}
    assert named(project, "held") == {finding["name"] for finding in report["findings"]}
    assert report["cleaned_up"]
    assert_nothing_is_left(cloud, project)


def test_it_shows_the_cost_and_starts_nothing_without_consent(cloud, project):
    text = said(project.fab(*CHECK, expect=2))
    assert re.search(r"at \$0\.\d+ an hour\. Its budget is \$1\.00.*add: --yes", text), text
    terminal = Terminal(*CHECK)
    terminal.expect("Go on")
    terminal.type("n\n")
    assert terminal.exit_status() == 1
    assert changes(cloud) == []
    assert not (project.folder / "report.md").exists()
    assert_nothing_is_left(cloud, project)


def test_failed_assumptions_are_reported_without_names_and_all_is_removed(cloud, project):
    cloud.set_price(None, market="on-demand")
    del cloud.gb_prices["efs_read"]
    cloud.fail("GetServiceQuota", "NoSuchResourceException", times=None)
    cloud.fail("GetParameter", "ParameterNotFound")
    words = f"alice is arn:aws:iam::{ACCOUNT}:user/alice at {cloud.my_address}, in {ACCOUNT}"
    cloud.before("CreateFileSystem", lambda _: cloud.fail("RunInstances", "Blocked", message=words))
    printed = []
    report = AwsCheck("us-west-2").run("report.md", printed.append)
    assert (report.ok, report.cleaned_up) == (False, True)
    assert named(project, "failed") == {"images", "prices", "traffic-prices", "quotas", "master"}
    assert named(project, "held") == {"gpu-names", "unknown-ids", "doctor", "simulator"}
    assert "Blocked: [name] is [ARN] at [address], in [account]" in results(project)["master"][1]
    assert words in "".join(printed)
    assert cloud.called("CreateFileSystem")
    assert_nothing_is_left(cloud, project)


@pytest.mark.parametrize("first", ["SIGINT", "SIGTERM", "a closed terminal"])
def test_signals_stop_the_steps_but_never_the_clean_up(cloud, project, first):
    cloud.boots_hosts = False
    started, answer = pause_at(cloud, "RunInstances")
    terminal = Terminal(*CHECK, "--yes")
    wait_until(started.is_set)
    cleaning, go_on = pause_at(cloud, "TerminateInstances")
    if first == "SIGINT":
        terminal.type("\x03")
    elif first == "SIGTERM":
        terminal.process.terminate()
    else:
        first = "SIGHUP"
        os.close(terminal.fd)
    wait_until(cleaning.is_set)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        terminal.process.send_signal(number)
    answer.set()
    go_on.set()
    assert terminal.process.wait() == 128 + signal.Signals[first]
    assert f"stopped by {first}. Nothing is left" in (project.folder / "report.md").read_text()
    assert named(project, "failed") == set()
    assert results(project)["master"][0] == "not reached"
    assert_nothing_is_left(cloud, project)


def test_after_a_kill_the_instance_has_a_deadline_and_the_next_check_removes_the_rest(
    cloud, project
):
    cloud.boots_hosts = False
    started, answer = pause_at(cloud, "RunInstances")
    check = Background(*CHECK, "--yes")
    wait_until(started.is_set)
    cloud.set_quota(0, "standard")  # so the other checks stop at `doctor`
    assert AwsCheck("us-west-2").run("other.md").cleaned_up
    (master,) = cloud.instances()  # a check that runs is left alone
    check.process.kill()
    check.process.wait()
    answer.set()
    assert "orphan_after_s=900" in cloud.user_data(master["InstanceId"])
    assert "clean-up has not finished" in (project.folder / "report.md").read_text()

    refusal = cloud.fail("DeleteFileSystem", "AccessDeniedException", times=None)
    text = said(project.fab(*CHECK, "--yes", expect=1))
    assert "is not all removed" in text
    assert "fab shutdown --cluster" in text
    assert "Nothing is left" not in text
    assert not cloud.instances()
    refusal.cancel()
    assert AwsCheck("us-west-2").run("report.md").cleaned_up
    assert_nothing_is_left(cloud, project)


def test_without_state_only_ones_own_old_checks_are_removed(cloud, project):
    old, recent = "check-aws-20200101-0000-0123abcd", AwsCheck("us-west-2").name
    owners = {old: "alice", recent: "alice", "check-aws": "alice", old[:-1] + "e": "bob"}
    for name, owner in owners.items():
        tags = {"cluster": name, "id": "0000abcd", "owner": f"user/{owner}"}
        tags = [{"Key": f"clustertool:{key}", "Value": value} for key, value in tags.items()]
        cloud.client("efs").create_file_system(
            CreationToken=f"clustertool-{name}-0000abcd", Tags=tags
        )
    cloud.settle()
    cloud.set_quota(0, "standard")
    assert AwsCheck("us-west-2").run("report.md").cleaned_up
    left = [row["name"] for row in project.json("list-clusters")]
    assert sorted(left) == sorted(owners.keys() - {old})
