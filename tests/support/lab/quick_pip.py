"""A lab host's pip. `install` puts on the path what `make labs` has installed and compiled."""

import runpy
import sys
import sysconfig
from pathlib import Path

UNPACKED = Path("/run/lab/unpacked")

if sys.argv[1] == "install" and sys.prefix != sys.base_prefix:
    Path(sysconfig.get_path("purelib"), "lab.pth").write_text(f"{UNPACKED}/preinstalled\n")
else:
    sys.path.insert(0, str(next(UNPACKED.glob("seed/lib/*/site-packages"))))
    runpy.run_module("pip", run_name="__main__")
