"""`--verbose`, and the progress of long steps."""

import json
import shlex

SECRET = "swordfish'marlin\"halibut"


def test_the_supervisors_work_is_traced_and_standard_output_stays_clean(lab, project, monkeypatch):
    lab.start()
    monkeypatch.setenv("PASS", SECRET)
    project.on(lab, secrets=["PASS"], env={"OTHER": "tuna"}, setup=["echo set-up-line"])
    project.write("grid-search.yaml", {"command": "echo a-trial {{n}}", "parameters": {"n": [1]}})
    direct = project.fab("run-command", "--command", f"echo {shlex.quote(SECRET)}", "--verbose")
    assert "ssh ubuntu@node1: connect to 10.77." in direct.stderr
    swept = project.fab("run-grid-search", "--json", "--verbose")
    assert json.loads(swept.stdout)[0]["state"] == "succeeded"
    command = project.fab("run-command", "--command", "echo a-command", "--verbose")
    everything = direct.stderr + swept.stderr + command.stderr
    theirs = "".join(line for line in everything.splitlines() if " supervisor: ssh " in line)
    assert all(part in theirs for part in ("set-up-line", "a-trial", "a-command", '"PASS": "***"'))
    assert not [fish for fish in ("swordfish", "marlin", "halibut", "tuna") if fish in everything]
    assert "ssh" not in project.fab("run-command", "--command", "true").stderr
