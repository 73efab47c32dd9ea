"""An environment's `pip`. It installs each requirements file once, for all instances of all tests.

The others link to those packages and share their bytecode, which saves each master seconds. They
get what the file asks for and nothing more. Any other command goes straight to the real pip.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CACHE = Path("/run/lab/installs")
PIP = [sys.executable, "-m", "pip"]


def installed(words, requirements):
    wheels = Path("/run/lab/unpacked/wheelhouse/filled").read_text()
    key = hashlib.sha256(repr((sys.version, wheels, words, requirements)).encode()).hexdigest()
    folder, draft = CACHE / key[:16], CACHE / "draft"
    fcntl.flock(os.open(CACHE, os.O_RDONLY), fcntl.LOCK_EX)
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)  # of an instance that was powered off
        command = [*PIP, *words, "--target", draft, "--requirement", "/dev/stdin"]
        if status := subprocess.run(command, input=requirements).returncode:
            sys.exit(status)
        draft.rename(folder)
    return folder


def main(words):
    if words[:1] != ["install"] or words[-2:-1] != ["--requirement"] or not CACHE.exists():
        os.execv(sys.executable, [*PIP, *words])
    for entry in installed(words[:-2], Path(words[-1]).read_bytes()).iterdir():
        link = Path(sysconfig.get_path("purelib"), entry.name)
        if not link.exists():
            link.symlink_to(entry)


main(sys.argv[1:])
