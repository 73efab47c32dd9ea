"""The options that a Python script takes, from its source and that of the modules it imports."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from clustertool.config.hydra import defaults as hydra_defaults
from clustertool.config.hydra.programs import entry_point
from clustertool.config.script import calls_of, imports_of, literal, parsed, source_of

MAX_MODULES = 25  # the nearest ones; a model library beside the script has hundreds
MAX_NESTING = 4  # of dataclasses

# Libraries that make options of a dataclass's fields or a function's parameters.
_FROM_SIGNATURES = re.compile(
    r"(tyro|draccus|pyrallis|simple_parsing|fire|typer|jsonargparse)\."
    r"(cli|parse|Fire|run|CLI|auto_cli)|(.*\.)?(HfArgumentParser|TrlParser|add_arguments)"
)
_TRAINER_ARGUMENTS = re.compile(r"\w*TrainingArguments|(SFT|DPO|GRPO|KTO|ORPO|Reward)Config")
_NOT_PARAMETERS = ("self", "cls")


class ScriptOption(Struct, frozen=True):
    flag: str  # `--lr`, Hydra's `model.lr`, or the name of a positional argument
    default: object = None
    is_required: bool = False
    is_switch: bool = False  # it takes no value
    joiner: str = " "  # between it and its value; empty for a positional argument

    @property
    def name(self) -> str:
        """Without its dashes, and the groups that it lies in."""
        return self.flag.lstrip("-").replace("-", "_").rpartition(".")[2].lower()


class ScriptInterface(Struct, frozen=True):
    options: list[ScriptOption] = []
    sources: dict[str, bytes] = {}  # the script first
    words: list[str] = []  # what must follow the script: a subcommand, or its config file
    is_hydra: bool = False
    is_trainer: bool = False  # it takes Hugging Face's `TrainingArguments`


def interface_of(script: str, root: Path, files: Collection[str]) -> ScriptInterface:
    sources = imports_of(script, root, files, MAX_MODULES).sources
    trees = {file: parsed(source) for file, source in sources.items()}
    # An imported script's options are for running it by itself, unless ours only hands over to it.
    libraries = [file for file in trees if file == script or b"__main__" not in sources[file]]
    for chosen in (libraries, list(trees)):
        found = _Reader(root, files, sources, trees).read(chosen)
        if found.options or found.is_hydra:
            break
    return found


class _Reader:
    def __init__(
        self,
        root: Path,
        files: Collection[str],
        sources: dict[str, bytes],
        trees: dict[str, ast.Module],
    ) -> None:
        self._root, self._files, self._sources, self._trees = root, files, sources, trees
        self._words: list[str] = []
        self._is_trainer = False
        self._defined = {
            node.name: node
            for tree in reversed(trees.values())
            for node in ast.walk(tree)
            if isinstance(node, ast.ClassDef | ast.FunctionDef)
        }

    def read(self, chosen: list[str]) -> ScriptInterface:
        for file in chosen:
            if b"hydra" in self._sources[file] and (entry := entry_point(self._trees[file])):
                return self._hydra(file, entry)
        options: dict[str, ScriptOption] = {}
        for tree in (self._trees[file] for file in chosen):
            for option in (*_declared(tree), *self._from_calls(tree), *_constants(tree)):
                options.setdefault(option.flag, option)
        found = list(options.values())
        return ScriptInterface(found, self._sources, self._words, is_trainer=self._is_trainer)

    def _hydra(self, file: str, entry: ast.expr) -> ScriptInterface:
        given = _arguments(entry, "config_path", "config_name")
        path = _last_text(given.get("config_path"), self._trees[file])
        name = _last_text(given.get("config_name"), self._trees[file])
        folder = Path(os.path.normpath(self._root / file / ".." / path))
        if path.endswith((".yaml", ".yml")):  # before Hydra 1.0, the path named the file
            folder, name = folder.parent, folder.name
        elif not folder.is_dir():  # it is computed, most often from the project's root
            folder = self._root / Path(path).name
        values: dict[str, object] = {}
        for call in (call for tree in self._trees.values() for call in calls_of(tree, ["store"])):
            stored = _arguments(call, "name", "node")
            if "node" in stored and "group" not in stored:  # a structured config
                for field in self._fields(stored["node"], "", 0):
                    values[field.flag] = (
                        hydra_defaults.MANDATORY if field.is_required else field.default
                    )
        values |= hydra_defaults.composed(folder, name) if name else {}
        sources = dict(self._sources)
        for target in (str(v) for key, v in values.items() if key.endswith("_target_")):
            module = "/" + target.rpartition(".")[0].replace(".", "/") + ".py"
            own = (one for one in self._files if f"/{one}".endswith(module))
            sources |= {one: source_of(self._root / one) for one in own}
        text = b"\n".join(sources.values()).decode(errors="replace")

        def is_required(key: str) -> bool:
            is_set_in_code = re.search(rf"\.{re.escape(key.rpartition('.')[2])} *=[^=]", text)
            return values[key] == hydra_defaults.MANDATORY and not is_set_in_code

        options = [ScriptOption(key, values[key], is_required(key), joiner="=") for key in values]
        if not name and folder != (self._root / file).parent:
            options.append(ScriptOption("--config-name", is_required=True))
        return ScriptInterface(options, sources, is_hydra=True)

    def _from_calls(self, tree: ast.Module) -> Iterator[ScriptOption]:
        imported = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        is_typer = bool(calls_of(tree, ["Typer"]))
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                yield from self._decorated(node, is_typer)
            if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute)):
                continue
            name = imported.get(written := ast.unparse(node.func), written)
            if _FROM_SIGNATURES.fullmatch(name):
                given = [*node.args, *(keyword.value for keyword in node.keywords)][:1]
                for target in (t for one in given for t in getattr(one, "elts", [one])):
                    yield from _as_flags(self._fields(target, "", 0), name)
            elif name.endswith("LightningCLI"):
                self._words = ["fit"] * ("run" not in _arguments(node))
                given_classes = _arguments(node, "model_class", "datamodule_class")
                for group, key in (("model", "model_class"), ("data", "datamodule_class")):
                    if key in given_classes:
                        yield from _as_flags(self._fields(given_classes[key], f"{group}.", 0), name)
                if "model_class" not in given_classes:
                    yield ScriptOption("--config", is_required=True)
                yield ScriptOption("--ckpt_path")
            elif name.endswith("DEFINE_config_file") and node.args:
                yield from self._config_file(node)

    def _decorated(self, function: ast.FunctionDef, is_typer: bool) -> Iterator[ScriptOption]:
        for decorator in map(ast.unparse, function.decorator_list):
            if is_typer and re.match(r"\w+\.command\(", decorator):
                yield from _as_flags(self._parameters(function, "", 0), "typer")
            elif re.match(r"(draccus|pyrallis)\.wrap", decorator):
                for config in filter(None, (one.annotation for one in function.args.args[:1])):
                    yield from _as_flags(self._fields(config, "", 0), decorator)

    def _config_file(self, call: ast.Call) -> Iterator[ScriptOption]:
        """Of ml_collections: a Python file whose fields become flags."""
        given = _arguments(call, "name", "default")
        flag, default = f"--{literal(call.args[0])}", literal(given.get("default"))
        beside = [
            file for file in self._files if re.search(r"(^|/)configs?/(?!__)[^/]+\.py$", file)
        ]
        script = Path(next(iter(self._sources))).parent
        beside = [file for file in beside if Path(file).parent.parent == script]
        usual = [file for file in beside if Path(file).stem in ("default", "base")]
        file = default if isinstance(default, str) else next(iter(usual or beside), "")
        if not file:
            yield ScriptOption(flag, is_required=True, joiner="=")
            return
        self._words += [f"{flag}={file}"] * (file != default)
        yield ScriptOption(flag, file, joiner="=")
        for node in ast.walk(parsed(source_of(self._root / file.partition(":")[0]))):
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute):
                owner, _, key = ast.unparse(node.targets[0]).partition(".")
                if owner in ("config", "cfg", "c"):
                    yield ScriptOption(f"{flag}.{key}", literal(node.value), joiner="=")

    def _fields(self, target: ast.expr, prefix: str, depth: int) -> Iterator[ScriptOption]:
        """Of the class or function that `target` names. Their flags have no dashes yet."""
        name = _name_of(target.func if isinstance(target, ast.Call) else target)
        node = self._defined.get(name) if depth <= MAX_NESTING else None
        if isinstance(node, ast.FunctionDef):
            yield from self._parameters(node, prefix, depth)
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.AnnAssign) and isinstance(member.target, ast.Name):
                key = prefix + member.target.id
                yield from self._field(key, member.annotation, member.value, depth)
            elif isinstance(member, ast.FunctionDef) and member.name == "__init__":
                yield from self._parameters(member, prefix, depth)
        for base in getattr(node, "bases", ()):
            yield from self._fields(base, prefix, depth + 1)
        is_own = isinstance(node, ast.ClassDef) and name not in map(_name_of, node.bases)
        if _TRAINER_ARGUMENTS.fullmatch(name) and not is_own:
            self._is_trainer = True
            yield ScriptOption("learning_rate", 5e-5)
            yield ScriptOption("per_device_train_batch_size", 8)
            yield ScriptOption("output_dir", is_required=True)
            yield ScriptOption("resume_from_checkpoint")

    def _parameters(
        self, function: ast.FunctionDef, prefix: str, depth: int
    ) -> Iterator[ScriptOption]:
        given = function.args
        defaults = [*[None] * (len(given.args) - len(given.defaults)), *given.defaults]
        pairs = zip([*given.args, *given.kwonlyargs], [*defaults, *given.kw_defaults], strict=False)
        for parameter, default in pairs:
            if parameter.arg not in _NOT_PARAMETERS:
                yield from self._field(prefix + parameter.arg, parameter.annotation, default, depth)

    def _field(
        self, key: str, kind: ast.expr | None, default: ast.expr | None, depth: int
    ) -> Iterator[ScriptOption]:
        if kind and (inner := list(self._fields(kind, f"{key}.", depth + 1))):
            is_given = isinstance(default, ast.Call) and bool(default.args or default.keywords)
            yield from (replace(one, is_required=one.is_required and not is_given) for one in inner)
            return
        is_required = default is None or _name_of(default) == "MISSING"
        if isinstance(default, ast.Call) and _name_of(default.func) in ("field", "Option"):
            given = _arguments(default, "default")
            is_required = not given.keys() & {"default", "default_factory", "init"}
            default = given.get("default")
        value = literal(default)
        yield ScriptOption(key, value, is_required, isinstance(value, bool))


def _as_flags(fields: Iterator[ScriptOption], library: str) -> Iterator[ScriptOption]:
    has_dashes = library.startswith(("tyro", "typer"))
    for field in fields:
        if library.startswith(("typer", "jsonargparse")) and field.is_required:
            yield replace(field, joiner="")
        else:
            flag = field.flag.replace("_", "-") if has_dashes else field.flag
            yield replace(field, flag=f"--{flag}", is_switch=field.is_switch and has_dashes)


def _declared(tree: ast.Module) -> Iterator[ScriptOption]:
    """Those of argparse, optparse, click and absl."""
    marks = calls_of(tree, ("mark_flag_as_required", "mark_flags_as_required"))
    marked = {literal(n) for call in marks for n in ast.walk(call) if isinstance(n, ast.Constant)}
    for call in calls_of(tree):
        function, given = _name_of(call.func), _arguments(call)
        values = {key: literal(value) for key, value in given.items()}
        flags = [text for word in call.args if isinstance(text := literal(word), str)]
        is_required = values.get("required") is True
        if function == "add_subparsers":
            yield ScriptOption("a subcommand", is_required=True, joiner="")
        elif flags and function in ("add_argument", "add_option", "option", "argument"):
            flag = next((flag for flag in flags if flag.startswith("--")), flags[0])
            action = ast.unparse(given["action"]) if "action" in given else ""
            is_switch = bool(
                re.search("true|false|const|count|Boolean", action) or "is_flag" in given
            )
            if flag.startswith("-"):
                yield ScriptOption(flag, values.get("default"), is_required, is_switch)
            else:
                is_optional = "nargs" in given and values["nargs"] in ("?", "*", None)
                yield ScriptOption(flag, values.get("default"), not is_optional, joiner="")
        elif flags and function.startswith("DEFINE_") and function != "DEFINE_config_file":
            default = literal(_arguments(call, "name", "default").get("default"))
            is_required |= flags[0] in marked and default is None
            yield ScriptOption(f"--{flags[0]}", default, is_required, joiner="=")


def _constants(tree: ast.Module) -> Iterator[ScriptOption]:
    """As in nanoGPT and its forks, where a file that is `exec`ed sets them from `--name=value`."""
    for place, node in enumerate(tree.body):
        if isinstance(node, ast.Expr) and re.match(r"exec\(open\(.*config", ast.unparse(node)):
            for earlier in tree.body[:place]:
                if isinstance(earlier, ast.Assign) and isinstance(earlier.targets[0], ast.Name):
                    yield ScriptOption(
                        f"--{earlier.targets[0].id}", literal(earlier.value), joiner="="
                    )


def _arguments(call: ast.expr, *names: str) -> dict[str, ast.expr]:
    """`names` are those of its first positional arguments."""
    if not isinstance(call, ast.Call):
        return {}
    named = {keyword.arg or "": keyword.value for keyword in call.keywords}
    return dict(zip(names, call.args, strict=False)) | named


def _name_of(node: ast.expr) -> str:
    return str(getattr(node, "attr", getattr(node, "id", "")))


def _last_text(node: ast.expr | None, tree: ast.Module) -> str:
    """Of an expression such as `str(ROOT / "configs")`, or of the constant that it names."""
    if isinstance(node, ast.Name):
        constants = {
            _name_of(s.targets[0]): s.value for s in tree.body if isinstance(s, ast.Assign)
        }
        node = constants.get(node.id)
    texts = [n for n in ast.walk(node) if isinstance(n, ast.Constant)] if node else []
    last = max(texts, key=lambda one: (one.lineno, one.col_offset), default=None)
    return last.value if last and isinstance(last.value, str) else ""
