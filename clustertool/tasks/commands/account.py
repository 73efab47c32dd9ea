"""Tasks that look at, or reach into, the user's AWS account."""

from __future__ import annotations

import contextlib
import os
import signal
from pathlib import Path

from clustertool.errors import ClusterToolError, InputError
from clustertool.model.text import counted, dollars, paragraph, plain
from clustertool.tasks.decorator import command
from clustertool.tasks.flags import required
from clustertool.tasks.invocation import Invocation
from clustertool.tasks.output import note, tell


@command()
def cost(run: Invocation, json: bool = False) -> bool:
    """Show what the cluster has cost since its launch, and what it costs an hour."""
    from clustertool.report.account import cost_text
    from clustertool.results.export import to_json

    run.tolerate_a_broken_file()
    cluster = run.cluster
    if json or cluster.capabilities.rents_nodes:
        print((to_json if json else cost_text)(cluster.cost()))
    else:
        print(f"`{cluster.name}` is on {cluster.provider}, where nothing is rented.")
    return True


@command(region="Search this AWS region alone.", all_regions="Search every AWS region.")
def list_clusters(
    run: Invocation, region: str | None = None, all_regions: bool = False, json: bool = False
) -> bool:
    """List the clusters that this machine knows, and all that AWS's tags show, orphans too."""
    from clustertool.report.account import cluster_list_text
    from clustertool.results.export import to_json

    found = run.cluster.list_clusters(region, all_regions)
    if json:
        print(to_json(found.clusters))
    else:
        tell(cluster_list_text(found))
    for problem in found.problems:
        note(plain(problem))
    return not found.problems


@command(
    name="With no cluster file here: the cluster's name. Its file is then written here.",
    region="With --name: its region. Default: that of your AWS configuration.",
    id="Which one, if several have the name. See: fab list-clusters",
)
def attach(
    run: Invocation, name: str | None = None, region: str | None = None, id: str | None = None
) -> bool:
    """Join or take over a cluster that was launched elsewhere, or rebuild its damaged state."""
    from clustertool.api.cluster import Cluster
    from clustertool.api.known_clusters import has_built_in
    from clustertool.config.cluster_file import named_cluster_file

    file = named_cluster_file(run.cluster_file)
    # With no file, it may be this folder's built-in cluster that needs repair.
    needs_file = not os.path.lexists(file) and bool(name or region or not has_built_in(file.parent))
    if needs_file:
        run.cluster = Cluster.named(required("name", name, "cifar"), region, file)
    elif name not in (None, run.cluster.name) or region not in (None, *run.cluster.regions):
        raise InputError(
            f"{file} is another cluster's file. Go to another folder, or add: --cluster NEW.yaml"
        )
    attached = run.cluster.attach(id)
    print(
        plain(f"Attached to `{run.cluster.name}` (id {attached.id}, of {attached.owner}): ")
        + f"{attached.state}, {counted(attached.nodes, 'node')}."
    )
    for text in attached.notes:
        tell(paragraph(text))
    if needs_file:
        provider = run.cluster.provider
        place = f"provider: {provider}\n{provider}: {{region: {attached.region}}}"
        Path(file).write_text(attached.file_text or f"name: '{name}'\n{place}\n")
        print(f"Wrote its cluster file to {file}. A sweep from here ships this folder's code.")
    return True


@command(
    region="Where to run it. Default: the region of your AWS configuration.",
    profile="The AWS profile to use. Default: $AWS_PROFILE, or the default one.",
    instance_type="Of both instances. Default: m7i-flex.large.",
    image="As `aws.image`. Default: ubuntu.",
    output="The report's file. Default: a new one here, check-aws-….md.",
    cluster="A cluster file whose region, profile, network and tags to use. It is not touched.",
)
def check_aws(
    run: Invocation,
    region: str | None = None,
    profile: str | None = None,
    instance_type: str | None = None,
    image: str | None = None,
    output: str | None = None,
    yes: bool = False,
    json: bool = False,
) -> int:
    """Try clustertool on your AWS account, for under $1, and report which assumptions held.

    It runs a small cluster of its own, and removes it again, also when it is interrupted.
    """
    from clustertool.api.check_aws import AwsCheck
    from clustertool.results.export import to_json

    check = AwsCheck(
        region, profile=profile, instance_type=instance_type, image=image, cluster=run.cluster_file
    )
    quote, output = check.quote(), output or f"{check.name}.md"
    rate = f"{dollars(quote.usd_per_hour)} an hour" if quote.usd_per_hour else "an unknown price"
    note(
        f"This rents two {quote.instance_type} spot instances in {quote.region}, in the account "
        f"{quote.account}, for about 20 minutes at {rate}. Its budget is "
        f"{dollars(quote.budget_usd)}.\nIt removes all that it makes, and what earlier checks left."
    )
    if not (yes or run.on_terminal):
        raise InputError(
            "Nothing was started: there is no terminal to ask on. To agree, add: --yes"
        )
    if not (yes or run.agrees("Go on?")):
        raise ClusterToolError("Nothing was started.")
    report = check.run(output, lambda text: note(paragraph(text)))
    with contextlib.suppress(OSError):  # after a hang-up, only the exit status can be given
        for left in check.leftovers:
            note(paragraph(left))
        print(to_json(report) if json else f"{report.summary}\nThe report: {plain(output)}")
    return 128 + signal.Signals[report.interrupted] if report.interrupted else int(not report.ok)
