"""Which cluster `shutdown` is to stop. It needs EC2, and nothing else has to work."""

from __future__ import annotations

import functools

from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, InputError
from clustertool.providers.aws.api import Api, AwsError
from clustertool.providers.aws.resources import tags
from clustertool.providers.aws.resources.tags import Found
from clustertool.providers.cloud.account import Notes, notes_in
from clustertool.providers.cloud.bounded import attempt
from clustertool.providers.cloud.spec import Identity
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.origin import origin_of

NOT_STOPPED = "Nothing was stopped; what runs goes on billing."


class Known(Struct, frozen=True):
    """What could be read of the state folder."""

    deployment: Deployment | None = None
    notes: Notes | None = None

    @property
    def id(self) -> str | None:
        if self.notes:
            return self.notes.identity.id
        return self.deployment.id if self.deployment and self.deployment.config.aws else None

    @property
    def is_launched(self) -> bool:
        if self.deployment:
            return self.deployment.launched and bool(self.id)
        return bool(self.notes and self.notes.master)


class Located(Struct, frozen=True):
    api: Api
    identity: Identity | None  # of the cluster to stop
    found: Found | None  # None if AWS does not list it
    others: list[Found]
    owner: str | None  # None if AWS did not say who we are
    problems: list[str]  # with the listings
    account: str | None = None


def recall(state: StateFolder, limit_s: float) -> Known:
    deployment, _ = attempt(limit_s, state.read)
    notes, _ = attempt(limit_s, lambda: notes_in(state))
    return Known(deployment, notes)


def locate(config: ClusterConfig, known: Known) -> Located:
    assert config.aws
    notes, limit_s = known.notes, config.timeouts.silence_s + config.timeouts.connect_s
    api = Api(_region(config, known), config.aws.profile)
    if not api.region:
        raise InputError(f"{config.file}: no region is set. Add: aws: {{region: us-west-2}}")
    caller, no_caller = attempt(limit_s, lambda: tags.who_am_i(api))
    if caller and notes and known.is_launched and notes.account != caller.account:
        raise InputError(
            f"`{config.name}` runs in the AWS account {notes.account}, but these "
            f"credentials are for {caller.account}. Set AWS_PROFILE or `aws.profile`."
        )
    listing, problems = tags.Listing(api, config.name), [no_caller] * bool(no_caller)
    try:
        listing.add_instances()
    except AwsError as error:
        if no_caller or not known.is_launched:  # else its instances may be known by their ids
            raise ClusterToolError(f"{error}\n{NOT_STOPPED}") from None
    for add in (listing.add_groups, listing.add_file_systems, listing.add_parameters):
        problems += filter(None, attempt(limit_s, add)[1:])
    found, owner = listing.clusters(), caller.owner if caller else None
    ours = choose(found, known, owner, origin_of(config).digest)
    if no_caller and not ours:  # these credentials may be for another account
        raise ClusterToolError(f"{no_caller}.\n{NOT_STOPPED}")
    identity = ours.identity if ours else None
    if not ours and known.is_launched:
        identity = notes.identity if notes else Identity(config.name, str(known.id), str(owner))
    others = [one for one in found if one is not ours]
    return Located(api, identity, ours, others, owner, problems, caller.account if caller else None)


def choose(found: list[Found], known: Known, owner: str | None, origin: str) -> Found | None:
    """What is launched from here, or else one of ours that no other machine or folder runs."""
    is_ours = functools.partial(_is_ours, known, owner, origin)
    return max(
        (one for one in found if one.identity.id and is_ours(one)),
        key=lambda one: (bool(one.live), one.identity.id == known.id, one.has_more),
        default=None,
    )


def left_billing(others: list[Found], known: Known, owner: str | None) -> list[Found]:
    """The namesakes that the user may have meant. With no state here, any may be."""
    return [
        one
        for one in others
        if one.live
        if not known.notes or one.identity.id == known.id or one.identity.owner == owner
    ]


def _is_ours(known: Known, owner: str | None, origin: str, one: Found) -> bool:
    is_known = one.identity.id == known.id
    if known.is_launched:
        return is_known
    if one.origins:
        return origin in one.origins and (is_known or owner in (None, one.identity.owner))
    return is_known or one.identity.owner == owner


def _region(config: ClusterConfig, known: Known) -> str | None:
    """A running cluster stays where it is, whatever its file says now."""
    if known.is_launched and known.notes:
        return known.notes.region
    as_launched = known.deployment.config if known.is_launched and known.deployment else config
    return as_launched.aws.region if as_launched.aws else None
