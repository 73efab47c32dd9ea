"""What `init` guesses of a project: its training script, its metric, and data that stays home."""

from __future__ import annotations

import ast
import collections
import os
import posixpath
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from clustertool.api.metrics import read_file
from clustertool.config.script import calls_of, literal, parsed, sample_output, source_of
from clustertool.config.script_options import ScriptInterface
from clustertool.config.shell_script import wrapper_of
from clustertool.model.plan import Metric
from clustertool.results.series import base_of

MAX_CANDIDATES = 300
MAX_DEPTH = 3

_SIGNS = {
    rb"__main__": 2,
    rb"add_argument|hydra\.main|click\.|tyro\.|typer\.|DEFINE_|ArgumentParser|Fire\(|CLI\(": 3,
    rb"\.backward\(|\.fit\(|trainer\.train\(|value_and_grad": 3,
}
_RUNS_WHEN_IMPORTED = re.compile(rb"(?m)^(for |while |with |(print|main|train|[\w.]+\.fit)\()")
_NOT_CODE = re.compile(r"(^|/)(tests?|docs?|build)/")
_NOT_SCRIPTS = re.compile(r"(fabfile|setup|conftest|__init__|test_.*|.*_test)\.py")
_USUAL_NAMES = ("train", "main", "run")
_HELD_OUT = (r"(?i)val|dev", r"(?i)test")  # the test set is better kept out of a choice
_GOALS = {
    "maximize": r"(?i)(episod|ep_).*(return|rew)",  # an agent's losses say little of its play
    "minimize": r"(?i)loss|ppl|perplexity|error|mse",
}
_OTHERWISE = r"(?i)acc|f1|auc|reward"
_DATA = re.compile(r"(\.\./)*([\w-]+/)*[\w-]*(data|datasets?)[\w-]*(?=/|$)")


def guess_script(folder: Path, files: Collection[str]) -> str | None:
    def score(file: str) -> int:
        text, stem = source_of(folder / file), Path(file).stem
        by_name = 4 * bool(re.search(r"(?<!no_)train", stem)) + 2 * (stem in _USUAL_NAMES)
        by_text = sum(worth for sign, worth in _SIGNS.items() if re.search(sign, text))
        is_library = b"__main__" not in text and not _RUNS_WHEN_IMPORTED.search(text)
        if Path(file).name == most_run:
            by_name, is_library = by_name + 4, False
        return by_name + by_text - min(file.count("/") + 1, 3) * ("/" in file) - 6 * is_library

    near = [f for f in files if f.count("/") <= MAX_DEPTH and not _NOT_CODE.search(f)]
    near = [file for file in near if file.isprintable()]
    found = [f for f in near if f.endswith(".py") and not _NOT_SCRIPTS.fullmatch(Path(f).name)]
    most_run = _most_run(folder, near)
    best = max(found[:MAX_CANDIDATES], key=score, default=None)
    if not best or (score(best) <= 0 and len(found) > 1):
        return None
    usual = (file for file in wrappers_of(best, folder, near) if Path(file).stem in _USUAL_NAMES)
    return next(usual, best)


def _most_run(folder: Path, files: Collection[str]) -> str:
    """The name of the Python file that most of a project's many shell scripts start, if any."""
    shells = [file for file in files if not file.endswith(".py")][:MAX_CANDIDATES]
    names = (set(re.findall(rb"(?<![\w-])[\w-]+\.py\b", source_of(folder / f))) for f in shells)
    counts = collections.Counter(name for found in names for name in found)
    usual = (name for name, count in counts.most_common(1) if count > max(2, len(shells) / 2))
    return next(usual, b"").decode()


def runs_in_its_folder(folder: Path, script: str, interface: ScriptInterface) -> bool:
    """Whether it names data, such as `../data`, that is found only from there."""
    sources = interface.sources.values()
    if interface.is_hydra or any(b"__file__" in source for source in sources):
        return False  # such a path need not start at the working directory
    named = {path for path in _data_paths(interface) if path.startswith("../")}
    is_found_here = any((folder / path).exists() for path in named)
    return not is_found_here and any((folder / Path(script).parent / p).exists() for p in named)


def wrappers_of(script: str, folder: Path, files: Collection[str]) -> list[str]:
    """The shell scripts that run it, and that a value can get through."""
    shells = [file for file in files if not file.endswith(".py")][:MAX_CANDIDATES]
    wrappers = {file: wrapper_of(source_of(folder / file), files) for file in shells}
    return [
        file
        for file, one in wrappers.items()
        if one and one.script == script
        if one.passes_on or any(inlet.variable for inlet in one.flags.values())
    ]


def guess_metric(interface: ScriptInterface) -> Metric | None:
    defaults = {option.flag: option.default for option in interface.options}
    if interface.is_trainer:
        name = str(defaults.get("--metric_for_best_model") or "loss").removeprefix("eval_")
        return Metric(f"eval_{name}", "minimize" if name.endswith("loss") else "maximize")
    for option in interface.options:  # what a checkpoint callback watches
        if option.name == "monitor" and re.fullmatch(r"[\w/@.-]+", str(option.default or "")):
            mode = defaults.get(option.flag.removesuffix("monitor") + "mode")
            if mode in ("min", "max"):
                return Metric(str(option.default), f"{mode}imize")
    trees = [parsed(source) for source in interface.sources.values()]
    names = _printed_names("".join(map(sample_output, trees)))
    names += [name for tree in trees for name in _logged_names(tree)]
    signs = [*_GOALS.items(), ("maximize", _OTHERWISE)]
    found = [Metric(name, goal) for goal, sign in signs for name in names if re.search(sign, name)]
    return min(found, key=lambda metric: _preference(metric.name), default=None)


def _preference(text: str) -> list[bool]:
    is_held_out = [re.search(sign, re.sub(r"(?i)value", "", text)) for sign in _HELD_OUT]
    return [not found for found in is_held_out]


def _printed_names(output: str) -> list[str]:
    """The nodes' own reader names them, so that the guess is a name that a trial will have."""
    lines = sorted(output.splitlines(), key=_preference)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "log").write_text("\n".join([*lines, ""]), encoding="utf-8", errors="replace")
        rows = read_file(Path(folder, "log"), None) if output else []
    # Without its label, a name means the series of evaluation, wherever the script prints that.
    names = [name for row in rows for name in row.get("values", ())]
    return [base_of(name) for name in sorted(names, key=_preference)]


def _logged_names(tree: ast.Module) -> Iterator[str]:
    """What goes to TensorBoard, to W&B, to Lightning's logger or to Keras's bar."""
    switches = (n for n in ast.walk(tree) if isinstance(n, ast.If) and _is_an_option(n.test))
    optional = {node for switch in switches for line in switch.body for node in ast.walk(line)}
    for call in calls_of(tree, ("log", "add_scalar", "scalar", "fit", "log_dict")):
        if call in optional:
            continue
        name = literal(call.args[0]) if len(call.args) > 1 else None
        if isinstance(name, str) and " " not in name:
            yield name
        elif any(
            keyword.arg in ("validation_data", "validation_split") for keyword in call.keywords
        ):
            yield "val_loss"
        elif keys := [key for data in call.args[:1] for key in _dict_keys(data)]:
            # A name such as `val/loss` is a logger's, wherever its dict is built.
            yield from (*keys, *(key for key in _dict_keys(tree) if "/" in key))


def _dict_keys(tree: ast.AST) -> list[str]:
    keys = [
        key for node in ast.walk(tree) if isinstance(node, ast.Dict) for key in node.keys if key
    ]
    texts = (literal(key) for key in sorted(keys, key=lambda key: key.lineno))
    return [text for text in texts if isinstance(text, str)]


def _is_an_option(test: ast.expr) -> bool:
    return bool(re.fullmatch(r"(args|opts?|cfg|config|FLAGS)\.\w+", ast.unparse(test)))


def _data_paths(interface: ScriptInterface) -> set[str]:
    texts = [option.default for option in interface.options]
    for tree in map(parsed, interface.sources.values()):
        texts += [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    paths = (re.sub(r"^\$\{.*?\}/", "", text) for text in texts if isinstance(text, str))
    matches = (_DATA.match(posixpath.normpath(path)) for path in paths if len(path) < 200)
    return {match[0] for match in matches if match}


def guess_data(folder: Path, interface: ScriptInterface, shipped: Collection[str]) -> list[str]:
    """Folders of data that the script names and that are here, but would not be shipped."""
    script = next(iter(interface.sources), "")
    start = posixpath.dirname(script) if runs_in_its_folder(folder, script, interface) else ""
    found: list[str] = []
    for path in sorted({posixpath.normpath(f"./{start}/{p}") for p in _data_paths(interface)}):
        is_shipped = any(file.startswith(f"{path}/") and "/." not in file for file in shipped)
        is_new = not (is_shipped or path.startswith(tuple(f"{other}/" for other in found)))
        if is_new and not (path in shipped and os.path.islink(folder / path)):
            found += [path] * any(n.name[0] != "." for n in (folder / path).glob("*"))
    return found
