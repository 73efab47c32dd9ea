"""What a provider can do. Code outside `providers/` reads this, and never the provider's name."""

from __future__ import annotations

from msgspec import Struct


class Capabilities(Struct, frozen=True, kw_only=True):
    scales: bool = False  # `launch --workers` changes the number of nodes
    # Nodes exist only after `launch`, may come late, and bill. A login counts as use of one.
    rents_nodes: bool = False
    # A cloud's tags say which cluster this is and whose, so neither our state nor the nodes must.
    tags_resources: bool = False
    caches_data: bool = False  # reading the shared storage is slow or billed, so nodes copy `data`
    on_this_machine: bool = False  # the nodes are folders here, each with a home of its own
    uses_own_logins: bool = False  # the user's accounts and keys, which may need a passphrase
    queues_jobs: bool = False  # a batch system finds each trial's nodes, and we see only its login
