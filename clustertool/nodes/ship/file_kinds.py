"""Which files are code or settings, and which may hold a secret. No I/O."""

from __future__ import annotations

import re

from clustertool.nodes.ship.key_formats import AWS_KEY_ID, key_in

MAX_SOURCE_BYTES = 1_000_000
MAX_SETTINGS_BYTES = 100_000

_SOURCE = re.compile(
    r"\.(py|pyi|pyx|pxd|sh|bash|zsh|slurm|sbatch|c|cc|cpp|cxx|cu|cuh|h|hpp|f|f90|rs|go|java|scala"
    r"|r|jl|lua|m|pl|js|ts|proto|cmake|mk)$|(^|/)(Makefile|CMakeLists\.txt|py\.typed|\.gitkeep)$",
    re.IGNORECASE,
)
_SETTINGS = re.compile(
    r"\.(ya?ml|toml|json|json5|jsonc|jsonnet|libsonnet|ini|cfg|conf|gin|xml|urdf|prototxt|pbtxt"
    r"|jinja2?|j2|lock)$|(^|/)((requirements|constraints)[^/]*\.txt|MANIFEST\.in|\.python-version"
    r"|\.project-root|\.gitignore|\.gitattributes)$",
    re.IGNORECASE,
)
_SHELL = (".sh", ".bash", ".zsh", ".slurm", ".sbatch")
_SECRET_PLACE = re.compile(
    r"(^|/)\.(env|envrc|ssh|aws|kaggle|kube|docker|gnupg|netrc)([./]|$)|\.env$"
    r"|(?<![a-z])(secrets?|credentials?|passwords?|api.?keys?|service.?account|kaggle\.json)(?![a-z])",
    re.IGNORECASE,
)
_SECRET_SETTINGS = re.compile(r"(?<![a-z])(keys?|token|auth|creds)(?![a-z])[^/]*$", re.IGNORECASE)
_TOKEN = (
    rb"\b(gh[pousr]_\w{30}|github_pat_\w{30}|glpat-[\w-]{20}|hf_[A-Za-z0-9]{30}|sk-[\w-]{30}"
    rb"|xox[abpr]-[\w-]{10}|AIza[\w-]{35})|://[^/\s:@]*:(?![${<%])[^/\s@]+@"
)
_SIGNS = re.compile(
    b"|".join([rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----", AWS_KEY_ID, _TOKEN])
)
# Most things called `…_key` index a dict or a cache, and are words: `observation.images.cam1`.
_WORD = rb"(?:[a-z]{1,15}\d{0,4}|\d{1,4})[a-z]{0,2}"
_WORDS = rb"%b(?:[_./]%b)+(?![\w+/.=-])" % (_WORD, _WORD)
# In a program only a quoted value counts: `token = tokens[0]` is code.
_ASSIGNED = (
    rb"(?i)(passw(or)?d|secret|(api|access|secret|private|wandb)[_-]?key"
    rb"|(db|sql|smtp|mail|ftp|admin|user)_?(pass|pwd?))['\"]?\]?[ \t]*[:=][ \t]*"
    rb"%(quote)b(?!(null|none|true|false)\b)\w[^\s'\"]{3}"
    rb"|((?P<sure>token|(auth|sign|crypt|licen|master)[a-z]*_key)|_key)['\"]?\]?[ \t]*[:=][ \t]*"
    rb"%(quote)b(?(sure)|(?!%(words)b))(?=[\w+/.-]*\d)[\w+/.-]{16}"
)
_IN_PROGRAMS = re.compile(_ASSIGNED % {b"quote": rb"['\"]", b"words": _WORDS})
_IN_SETTINGS = re.compile(_ASSIGNED % {b"quote": rb"['\"]?", b"words": _WORDS})


def is_source(path: str) -> bool:
    return bool(_SOURCE.search(path))


def is_source_or_settings(path: str, size: int) -> bool:
    if is_source(path):
        return size <= MAX_SOURCE_BYTES
    return bool(_SETTINGS.search(path)) and size <= MAX_SETTINGS_BYTES


def is_named_like_a_secret(path: str) -> bool:
    return bool(
        _SECRET_PLACE.search(path) or (_SECRET_SETTINGS.search(path) and not is_source(path))
    )


def holds_a_secret(path: str, content: bytes) -> bool:
    is_program = is_source(path) and not path.endswith(_SHELL)
    assigned = _IN_PROGRAMS if is_program else _IN_SETTINGS
    return bool(_SIGNS.search(content) or assigned.search(content) or key_in(content))
