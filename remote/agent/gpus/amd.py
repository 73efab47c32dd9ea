"""AMD GPUs and their compute processes, from the files that ROCm's runtime reads itself.

rocm-smi and amd-smi are often absent, and number the GPUs in another order than the runtime.
"""

from __future__ import annotations

import os
from pathlib import Path

from .model import AMD, INTEGRATED, Desktop, Gpu, GpuProcess

ROOT = Path("/")
_KFD = "sys/class/kfd/kfd"
_MIB = 1 << 20
# The graphics of Ryzen processors. Later ones are told by how little memory is set aside for them.
_INTEGRATED = {
    *("gfx801", "gfx902", "gfx909", "gfx90c", "gfx1013", "gfx1033", "gfx1035", "gfx1036"),
    *("gfx1037", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
}
_INTEGRATED_MIB = 2048


def read_amd_gpus() -> tuple[list[Gpu], list[GpuProcess]]:
    """With the integrated ones, since they take up a number."""
    gpus: list[Gpu] = []
    users = []
    for number, (gpu_id, facts) in enumerate(_usable_nodes()):
        device = _device(facts)
        used, total = (_number(device / f"mem_info_vram_{n}", _MIB) for n in ("used", "total"))
        version = facts.get("gfx_target_version", 0)
        target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
        is_integrated = target in _INTEGRATED or 0 < (total or 0) <= _INTEGRATED_MIB
        gpus.append(
            Gpu(
                number,
                f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else "",
                _text(device / "product_name") or f"AMD {target if version else 'GPU'}",
                used,
                total,
                _number(device / "gpu_busy_percent"),
                INTEGRATED if is_integrated else AMD,
            )
        )
        for process in [] if is_integrated else _numbered(ROOT / _KFD / "proc"):
            # A process has this file for every GPU, also for those that it does not use.
            if mib := _number(process / f"vram_{gpu_id}", _MIB):
                users.append(GpuProcess(number, int(process.name), "[Not Found]", mib))
    return gpus, users


def read_amd_desktops() -> dict[int, Desktop]:
    return {
        number: Desktop("enabled" in map(_text, _device(facts).glob("drm/card*/card*/enabled")), 0)
        for number, (_, facts) in enumerate(_usable_nodes())
    }


def _usable_nodes() -> list[tuple[str, dict[str, int]]]:
    """The runtime passes over GPUs that it may not open, as in a container that has only some."""
    nodes = []
    for node in _numbered(ROOT / _KFD / "topology/nodes") if _may_open("kfd") else []:
        pairs = (line.partition(" ") for line in _text(node / "properties").splitlines())
        facts = {name: int(value) for name, _, value in pairs if value.isdigit()}
        if facts.get("simd_count") and _may_open(f"dri/renderD{facts.get('drm_render_minor')}"):
            nodes.append((_text(node / "gpu_id"), facts))
    return nodes


def _device(facts: dict[str, int]) -> Path:
    return ROOT / f"sys/class/drm/renderD{facts['drm_render_minor']}/device"


def _may_open(device: str) -> bool:
    return os.access(ROOT / "dev" / device, os.R_OK | os.W_OK)


def _numbered(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(filter(str.isdigit, os.listdir(folder)), key=int)]
    except OSError:
        return []


def _number(path: Path, unit: int = 1) -> int | None:
    text = _text(path)
    return int(text) // unit if text.isdigit() else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
