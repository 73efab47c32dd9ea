"""`--verbose`, and the progress of long steps."""

from tests.support.helpers import said

SECRET = "swordfish'marlin\"halibut"


def test_on_aws_the_masters_calls_are_traced_and_its_nodes_examined(cloud, project, monkeypatch):
    monkeypatch.setenv("PASS", SECRET)
    project.on_aws(1, secrets=["PASS"])
    text = project.fab("launch", "--skip-checks", "--verbose").stderr
    assert "s aws us-west-2 ec2:RunInstances" in text
    assert "supervisor: aws us-west-2 ec2:RunInstances" in text
    assert text.count("ssm:PutParameter {") == text.count('"Value": "***"') > 0
    assert not [part for part in ("swordfish", "PRIVATE KEY", "cloud-config") if part in text]
    project.write("grid-search.yaml", {"command": "python3 t.py"})
    project.write("t.py", "import absent")
    found = said(project.fab("doctor", expect=1))
    assert all(part in found for part in ("2 nodes share ~/shared", "lacks absent")), found
