"""The files that programs leave on a node, and that nobody would miss. No I/O.

What is not listed here keeps its worker, which only costs money. So a name is listed only if no
one would choose it for a result.
"""

from __future__ import annotations

import re
from typing import Mapping

_ANYWHERE = re.compile(
    r"\.cache|__pycache__|lost\+found|\.locks|.+\.(pyc|lock|pid)|(models|datasets)--.+"
    r"|\.(mypy|ruff|pytest)_cache"
)
_IN_HOME = re.compile(
    r"\.(nv|triton|cupy|numba|torch|npm|ipython|matplotlib|astropy|dgl|paddle|ray|deepspeed)"
    r"|\.keras/(keras\.json|datasets|models)|\.conda/(pkgs|environments\.txt)|\.cargo/(registry|git)"
    r"|\.config/(matplotlib|wandb|Ultralytics|vllm|procps|htop)|\.local/state"
    r"|\.local/share/(wandb|uv|virtualenv|nano|jupyter/runtime)|\.aws/(cli|sso)/cache"
    r"|(nltk|scikit_learn|gensim|seaborn)[-_]data|tensorflow_datasets|\.mxnet/(models|datasets)"
    r"|\.(vscode|cursor|windsurf|vscodium|zed)[-_]server[\w-]*|\.ssh/(known_hosts|authorized_keys).*"
    r"|\.\w+_history|\.(lesshst|viminfo|wget-hsts|sudo_as_admin_successful|Xauthority|netrc)"
)
_IN_TEMPORARY = re.compile(
    # `tempfile` and `mktemp` make up names, which `tmp_results` only resembles.
    r"tmp(?!_[a-z]+(\.|$))[a-z0-9_]{8}(\.\w+|wandb[\w-]*)?|tmp\.\w{10}"
    r"|(torchinductor|torchelastic|hsperfdata|joblib_memmapping_folder|psm)_.+|torch_[\d_]+"
    r"|(pip|pymp|nccl|matplotlib|uv|systemd-private|snap-private|tmux|ssh|vscode|ray-trial)-.+"
    r"|torch-shm-dir-.+|__autograph_generated_file.+|__KMP_REGISTERED_LIB.+|(sem|cuda\.shm)\..+"
    r"|wandb-[\d-]+\w*|tmpxft_.+|ray|nvidia-mps|data-gym-cache|\.tensorboard-info|\.(X11|ICE|XIM|font|Test)-unix"
    r"|clustertool[-.].+"
)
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
        self._named |= {
            path
            for name, path in env.items()
            if "CACHE" in name and "cache" in path.rpartition("/")[2].lower()
        }

    def has(self, path: str) -> bool:
        """Of a file, or of a folder with all that is in it."""
        folder, _, name = path.rpartition("/")
        return bool(
            path in self._named
            or _ANYWHERE.fullmatch(name)
            or (path.startswith(self._home) and _IN_HOME.fullmatch(path, len(self._home)))
            or (folder in self._temporary and _IN_TEMPORARY.fullmatch(name))
        )
