"""Where `remote/` and `configs/` are: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path


def bundled(name: str) -> Path:
    package = Path(__file__).resolve().parent
    in_wheel = package / "_bundled" / name
    return in_wheel if in_wheel.is_dir() else package.parent / name
