"""Find another Python on this machine: `python -m tests.support.pythons 3.10` prints its path."""

import os
import subprocess
import sys
from pathlib import Path


def find(version):
    """The real file, or None. A name on PATH may be a shim that runs only in some folders."""
    name = f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    candidates = [Path(folder, name) for folder in os.get_exec_path()]
    candidates += sorted(pyenv.glob(f"versions/{version}.*/bin/{name}"), reverse=True)
    for path in candidates:
        if os.access(path, os.X_OK):
            ask = [path, "-I", "-c", "import sys; print(sys.executable)"]
            done = subprocess.run(ask, capture_output=True, text=True)
            if done.returncode == 0:
                return done.stdout.strip()
    return None


def why_not_found(version):
    return f"there is no python{version} on PATH or in pyenv"


if __name__ == "__main__":
    print(find(sys.argv[1]) or sys.exit(why_not_found(sys.argv[1])))
