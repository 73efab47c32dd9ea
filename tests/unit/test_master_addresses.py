"""Where a master looks for a node, and from where the node lets it in."""

from clustertool.nodes.cluster_key.addresses import candidates, source_pattern
from clustertool.nodes.cluster_key.survey import Host


def host(name, *addresses, configured=("gpu.example", 22), **more):
    return Host(
        configured=configured,
        user="me",
        machine=(name,),
        entered_at=(addresses[0], 22),
        addresses=addresses,
        **more,
    )


MASTER = host("one", "10.1.0.1", "172.17.0.1", "fd00::a:b", temporary=("fd00::a:b",))


def test_the_configured_name_is_first_and_the_masters_own_addresses_are_never_tried():
    node = host("two", "192.0.2.2", "fd00::2", "172.17.0.1", "192.168.0.2", "10.1.0.2")
    found = [name for name, _ in candidates(node, MASTER)]
    assert found == ["gpu.example", "192.0.2.2", "two", "10.1.0.2", "192.168.0.2", "fd00::2"]


def test_a_forwarded_port_is_last_however_many_addresses_the_node_has():
    many = [f"10.1.0.{n}" for n in range(2, 20)]
    found = candidates(host("two", "127.0.0.1", *many, configured=("localhost", 2222)), MASTER)
    assert (found[0], found[-1], len(found)) == (("two", 22), ("localhost", 2222), 8)


def test_only_an_address_that_will_expire_is_widened_to_its_network():
    assert source_pattern("fd00::a:b", MASTER) == "fd00::/64"
    assert source_pattern("fd00::1", MASTER) == "fd00::1"
