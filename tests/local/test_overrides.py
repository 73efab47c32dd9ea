"""`--set` in Hydra's syntax, and the flags that stand in for a sweep file."""

FILE = {"command": "t {{overrides}}", "parameters": {"lr": [1, 2], "db.user": "me"}}


def test_a_command_needs_no_file_and_reads_none(project):
    project.write("grid-search.yaml", FILE)
    project.write("fit.py", "import sys; print('score:', sys.argv[1].split('=')[1])")
    project.local(workers=0)
    found = project.json(
        *("run-grid-search", "--command", "python fit.py {{args}}", "--set", "a.b=range(1,9)"),
        *("--trials", "2", "--metric", "score", "--goal", "maximize"),
    )
    assert [(row["params"], row["metrics"]["score"]) for row in found] == [
        ({"a.b": 2}, 2),
        ({"a.b": 1}, 1),
    ]
    assert project.load().sweep().name == "fit"
