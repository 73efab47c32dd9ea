"""`launcher: ray` in a sweep file."""

from agent.metrics.parser import MetricReader


def test_what_ray_and_torch_print_of_their_own_is_no_metric():
    log = (
        "2026-12-25 18:48:38,271\tINFO worker.py:1831 -- Connecting to existing Ray cluster...\n"
        "\x1b[33m(raylet, ip=10.0.0.2)\x1b[0m Spilled 30 MiB, objects: 4\n"
        "\x1b[36m(learn pid=239)\x1b[0m [2026-12-25 18:48:41,001 E 239 251] core.cc:88: code: 14\n"
        "Trial status: 1 RUNNING | 2 PENDING\n"
        "\x1b[36m(learn pid=239, ip=10.0.0.2)\x1b[0m epoch=2 loss=0.5\n"
        '(pid=240) {"top1": 0.9}\n'
        "(of the run) pid=7\n"
        "top5=0.8\x1b[36m(learn pid=239)\x1b[0m saved2026-12-25 18:48:38,271\tINFO a.py:1 -- b\n"
        "(Learner(rank=1) pid=241) SystemExit: 1\n"
        "[rank0]:[W1225 18:59:29.031574367 socket.cpp:207] [c10d] No hostname. err=-3\n"
        "[Gloo] Rank 0 is connected to 1 peer ranks. Expected number of peer ranks is : 1\n"
        "I1225 18:59:29.031574 139 train.py:9] loss=1\n"
    )
    rows = MetricReader().feed(log.encode())
    assert rows[:-1] == [{"epoch": 2, "loss": 0.5}, {"top1": 0.9}, {"pid": 7}, {"top5": 0.8}]
    assert rows[-1]["loss"] == 1
