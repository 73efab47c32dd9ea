"""What `init` writes for each kind of project runs, or says what it lacks."""

from tests.support.init import ARGPARSE


def test_loss_curves_need_no_file_but_the_one_that_init_writes(init, project):
    source = ARGPARSE.replace("True", "False") + "print(f'val_loss={parser.parse_args().lr}')"
    init({"train.py": source})
    project.fab("run-grid-search")
    words = ["run-loss-curve", "--best-of", "grid-search", "--dry-run"]
    advised = project.fab(*words, expect=2).stderr.partition("add: ")[2].split()
    assert [trial["params"] for trial in project.json(*words, *advised)] == [{"lr": 0.03}]
