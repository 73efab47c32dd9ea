"""Files as people and their programs save them."""

from tests.support.helpers import log_of


def save(project, name, content):
    path = project.folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_a_row_more_is_a_trial_more_of_the_same_sweep(project):
    cluster = project.local(workers=0)
    project.write("s.yaml", "command: printf '<%s>' {{args}}\ntrials: t.csv\nencoding: cp1252")
    save(project, "other.yaml", "command: ls\ntrials: other.csv".encode("utf-16"))
    for table, count in (("v;w\r\n3.10;$(id) é\r\n", 1), ("v;w\r\n3.10;$(id) é\r\n007;no\r\n", 2)):
        save(project, "t.csv", table.encode("cp1252"))
        save(project, "other.csv", table)
        sweep = cluster.submit("s.yaml")
        assert (sweep.name, [result.attempts for result in sweep.wait()]) == ("s", [1] * count)
    assert "<--v=3.10><--w=$(id) é>" in log_of(sweep)
    assert "<--v=007><--w=no>" in log_of(sweep)
    save(project, "labels.csv", "which,code,reads\n")
    assert cluster.submit("s.yaml").name == "s-2"
