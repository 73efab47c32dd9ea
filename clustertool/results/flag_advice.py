"""What to change in a command whose arguments the program refused."""

from __future__ import annotations

import re
from collections.abc import Collection

from clustertool.errors import nearest
from clustertool.model.command.arguments import truth_of, words_of
from clustertool.model.command.template import WORD_LISTS
from clustertool.model.plan import SweepPlan
from clustertool.model.space import Setting, Value
from clustertool.results.failure_causes import FailureCause, FailureKind

_TAKES_NO_VALUE = re.compile(r"ignored explicit argument|does not take a value")
_PASSED = re.compile(r"""(?<!\S)(-[\w.-]+)[= ]+["']?\{\{ *([\w./@-]+) *\}\}["']?(?!\S)""")
_SYNONYMS = {"lr": "learning_rate", "learning_rate": "lr", "bs": "batch_size"}


def flag_advice(
    cause: FailureCause, tail: str, plan: SweepPlan, setting: Setting, known: Collection[str]
) -> str:
    """`known` are the script's flags or keys, as far as its source shows them."""
    subject = cause.subject
    if cause.kind is FailureKind.MISSING_FLAG:
        return f"The script needs {subject}. Add it to `command`."
    if cause.kind is FailureKind.UNKNOWN_KEY:
        return (
            f"The script's Hydra config has no key `{subject}`.{_meant(subject, known)} "
            "Use one of its keys in `command`, or as the parameter's name."
        )
    if forms := _other_forms(cause, tail, plan, setting):
        return " ".join(forms)
    if cause.kind is FailureKind.BAD_VALUE:
        what = f"the value of {subject}" if subject else "an override"
        return f"The script refused {what}. Correct it in `parameters` or `command`."
    words = re.findall(r"[^\s,'\[\]]+", subject) or [subject]
    flag = next((word for word in words if word.startswith("-")), words[0]).partition("=")[0]
    known = [*known, *re.findall(r"(?<=\[)--[\w.-]+", tail)]  # from its usage message
    is_named = flag.lstrip("-") in setting and plan.command.names & WORD_LISTS.keys()
    fix = "Rename or remove that parameter." if is_named else "Correct `command`."
    return f"The script does not take {flag}.{_meant(flag, known)} {fix}"


def _meant(wrong: str, known: Collection[str]) -> str:
    def plain(flag: str) -> str:
        return flag.lstrip("-").replace("-", "_").rpartition(".")[2].lower()

    others = [flag for flag in known if flag != wrong]
    alike = (flag for flag in others if plain(flag) in (plain(wrong), _SYNONYMS.get(plain(wrong))))
    near = next(alike, None) or nearest(wrong, others)
    return f" Did you mean `{near}`?" if near else ""


def _other_forms(cause: FailureCause, tail: str, plan: SweepPlan, setting: Setting) -> list[str]:
    """For each refused parameter that should be several words, or a flag without a value."""
    command, forms = plan.command, []
    passed = {
        name: (flag, m[0]) for m in _PASSED.finditer(command.text) for flag, name in [m.groups()]
    }
    if command.names & {"args", "args_no_equals", "args_no_boolean_flags", "flags"}:
        has_form = {place.name for place in command.placeholders if place.is_list or place.switch}
        passed = {name: (f"--{name}", "") for name in setting if name not in has_form} | passed
    for name, (flag, written) in passed.items():
        if not (value := setting.get(name)):
            continue
        is_refused = cause.kind is FailureKind.BAD_VALUE and flag in cause.subject.split("/")
        is_stray = cause.kind is FailureKind.UNKNOWN_FLAG and "-" not in cause.subject
        is_stray &= value.text.lower() in re.findall(r"\w+", cause.subject.lower())
        is_switch = is_stray or (is_refused and _TAKES_NO_VALUE.search(tail))
        if is_switch and truth_of(value.text) is not None and _may_be_switch(flag, tail):
            if plan.formats.is_wandb:
                return [f"{flag} takes no value. Use ${{args_no_boolean_flags}} in `command`."]
            forms.append(f"{flag} takes no value: {_edit(written, _switch(name, flag, tail))}.")
        elif (
            is_refused
            and _is_several(value, tail)
            and not (written == "" and "flags" in command.names)
        ):
            edit = _edit(written, f"{flag} {{{{{name}...}}}}")
            forms.append(f"For {flag} to get a word for each member, {edit}.")
            if len(words_of(value.text, value.typed)) < 2 and not isinstance(value.typed, list):
                forms.append(f"Write each value as a list, as in `{name}: [[1, 2], [3, 4]]`.")
            forms += ["For a W&B file, give the command with --command."] * plan.formats.is_wandb
    return forms


def _may_be_switch(flag: str, tail: str) -> bool:
    """Unless the usage message shows it with a value."""
    return not re.search(rf"{re.escape(flag)} [A-Z{{\[]", tail.partition("error:")[0])


def _switch(name: str, flag: str, tail: str) -> str:
    opposite = f"--no-{flag.lstrip('-')}"
    is_paired = f"{flag} | {opposite}" in tail or "For full helptext" in tail  # tyro's all are
    return f"{{{{{name}?{flag}{f':{opposite}' * is_paired}}}}}"


def _is_several(value: Value, tail: str) -> bool:
    is_counted = re.search(r"(expected|requires) \d+ arguments", tail)
    is_list = isinstance(value.typed, list) or re.search(r"\S[ ,]+\S", value.text)
    return bool(is_counted or is_list)


def _edit(written: str, form: str) -> str:
    return (
        f"in `command`, replace `{written}` with `{form}`"
        if written
        else f"add `{form}` to `command`"
    )
