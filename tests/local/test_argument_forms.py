"""Lists, flags and Hydra's quoting, in a real sweep."""

import re

HYDRA = "import hydra\n@hydra.main(config_path=None)\ndef main(cfg): ...\n"


def test_the_quotes_reach_a_trial_and_its_resumption(project):
    project.write("hydra.py", "main = lambda **keys: lambda function: function")
    project.write(
        "t.py",
        HYDRA + "import os, sys\n"
        "print(*sys.argv[1:])\n"
        "os.chdir(os.environ['CLUSTERTOOL_CHECKPOINT_DIR'])\n"
        "open('epoch=3-step=100.json', 'w').write('1')\n"
        "exit(os.environ['CLUSTERTOOL_ATTEMPT'] == '1')",
    )
    sweep = {"command": "python t.py {{overrides}}", "parameters": {"k": "a=b"}, "retries": 1}
    sweep |= {"resume_args": "ckpt_path={{checkpoint}}", "checkpoints": "*.json"}
    cluster = project.local(0)
    assert cluster.preview(sweep).trials[0].command == """python t.py 'k="a=b"'"""
    [result] = cluster.submit(sweep).wait()
    assert re.search(r'k="a=b" ckpt_path="/.*/epoch=3-step=100.json"', result.log_tail)
