"""The files that programs leave on a node, and that nobody would miss. No I/O.

What is not listed here keeps its worker, which only costs money. So a name is listed only if no
one would choose it for a result.
"""

from __future__ import annotations

import os
import re
import stat
from typing import Mapping

_ANYWHERE = re.compile(
    r"\.cache|__pycache__|lost\+found|\.locks|.+\.pyc|(models|datasets)--.+"
    r"|\.(mypy|ruff|pytest)_cache"
)
_MARKER = re.compile(r".+[.-](lock|pid)")
LONGEST_MARKER = 32  # it holds a pid at most, unlike uv.lock
_IN_HOME = re.compile(
    r"\.(nv|triton|cupy|numba|torch|npm|ipython|matplotlib|astropy|dgl|paddle|ray|deepspeed)"
    r"|\.keras/(keras\.json|datasets|models)|\.conda/(pkgs|environments\.txt)|\.cargo/(registry|git)"
    r"|\.config/(matplotlib|wandb|Ultralytics|vllm|mlflow|uv|procps|htop)|\.local/state"
    r"|\.(mamba|pytensor|tilelang|u2net|landscape|motd_shown)|\.(EasyOCR/model|insightface/models)"
    r"|stanza_resources|\.d4rl/datasets|\.flair/(datasets|embeddings|models)"
    r"|\.local/share/(wandb|uv|virtualenv|nano|jupyter/runtime)|\.aws/(cli|sso)/cache"
    r"|(nltk|scikit_learn|gensim|seaborn)[-_]data|tensorflow_datasets|\.mxnet/(models|datasets)"
    r"|\.(vscode|cursor|windsurf|vscodium|zed)[-_]server[\w-]*|\.ssh/(known_hosts|authorized_keys).*"
    r"|\.\w+_history|\.(lesshst|viminfo|wget-hsts|sudo_as_admin_successful|Xauthority|netrc)"
)
_IN_TEMPORARY = re.compile(
    r"(torchinductor|torchelastic|hsperfdata|joblib_memmapping_folder|tmpxft)_[^/]+"
    r"|torch-shm-dir-.+|__autograph_generated_file.+|__KMP_REGISTERED_LIB.+|cuda\.shm\..+"
    r"|ray/(session_.+|ray_current_cluster|prom_metrics_service_discovery\.json)"
    r"|wandb-\d+-\d+[\w-]*|vscode-(typescript|ipc|git|ssh).*|(systemd|snap)-private-.+"
    r"|nvidia-mps|data-gym-cache|tfhub_modules|tpu_logs|torch_extensions|dask-scratch-space.*"
    r"|\.tensorboard-info|\.(X11|ICE|XIM|font|Test)-unix"
)
# `tempfile` and `mktemp` make these for their owner alone. A person's `tmp_run_001.pt`,
# `nccl-tests` or `pip-freeze.txt` has the usual permissions.
_MADE_UP = re.compile(
    r"tmp(?!_[a-z]+(\.|$))[a-z0-9_]{8}(\.\w+|wandb[\w-]*)?|tmp\.\w{10}|psm_\w+|torch_[\d_]+"
    r"|(pip|pymp|nccl|matplotlib|uv|tmux|ssh|ray-trial|clustertool)-[\w-]+|(sem|ompi|clustertool)\..+"
)
_CRASH_REPORTS = ("/var/crash", "/var/lib/apport")  # Ubuntu gives them to the program's user
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
# Not HF_HOME or TORCH_HOME themselves, which may be set to a whole disk.
_BENEATH = {
    "HF_HOME": ("hub", "datasets", "modules", "xet", "metrics", "evaluate", "assets"),
    "TORCH_HOME": ("hub",),
    "XDG_CACHE_HOME": ("huggingface", "torch", "torch_extensions", "pip", "uv", "wandb"),
}


class Caches:
    def __init__(self, home: str, env: Mapping[str, str]) -> None:
        """`env` has absolute paths."""
        self._home = home + "/"
        self._temporary = {*_TEMPORARY, env.get("TMPDIR", "/tmp")}
        self._named = {
            f"{env[name]}/{folder}" for name in env.keys() & _BENEATH for folder in _BENEATH[name]
        }
        self._named.update(_CRASH_REPORTS)
        self._named |= {
            path
            for name, path in env.items()
            if "CACHE" in name and "cache" in path.rpartition("/")[2].lower()
        }

    def has(self, path: str, status: os.stat_result) -> bool:
        """Of a file, or of a folder with all that is in it."""
        folder, _, name = path.rpartition("/")
        is_tiny = not stat.S_ISDIR(status.st_mode) and status.st_size <= LONGEST_MARKER
        is_private = not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        return bool(
            path in self._named
            or _ANYWHERE.fullmatch(name)
            or (is_tiny and _MARKER.fullmatch(name))
            or (path.startswith(self._home) and _IN_HOME.fullmatch(path, len(self._home)))
            or (is_private and folder in self._temporary and _MADE_UP.fullmatch(name))
            or any(
                path.startswith(f"{root}/") and _IN_TEMPORARY.fullmatch(path, len(root) + 1)
                for root in self._temporary
            )
        )
