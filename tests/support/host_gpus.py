"""GPUs for lab hosts: an `nvidia-smi` that prints recorded output."""

from tests.support.helpers import ROOT

ANSWERS = ROOT / "tests/data/nvidia-smi"
GPUS = (ANSWERS / "four-gpus.csv").read_text()
UUIDS = [line.split(", ")[1] for line in GPUS.splitlines()]


def give_gpus(host):
    (host.bin / "gpus").write_text(GPUS.replace("31207, 40960, 98", "4, 40960, 0"))
    use_gpus(host, {})
    host.install(
        "nvidia-smi",
        "#!/bin/sh\ncase $1 in --query-gpu=*) cat /usr/local/bin/gpus;;"
        " *) cat /usr/local/bin/apps;; esac\n",
    )


def use_gpus(host, pids):
    (host.bin / "apps").write_text(
        "".join(f"{UUIDS[n]}, {p}, python, 900\n" for n, p in pids.items())
    )
