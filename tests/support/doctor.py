"""Reading `doctor`'s checks."""

SWEEP = {"command": "python3 train.py {{args}}", "parameters": {"n": [1]}}


def troubles(cluster):
    found = [check for check in cluster.doctor() if check.result != "ok"]
    # The disk that the tests run on may really be low.
    found = [c for c in found if (c.result, c.name) != ("warning", "disk") or " MB " in c.detail]
    return [f"{c.result} {c.name}: {c.detail} => {c.fix}" for c in found]


def assert_troubles(cluster, *expected):
    """Each is the parts of one finding."""
    found = troubles(cluster)
    assert len(found) == len(expected), found
    for parts in expected:
        assert any(all(part in text for part in parts) for text in found), (parts, found)
