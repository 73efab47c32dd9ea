"""Reading a command, and checking that each of its placeholders can be filled safely."""

from __future__ import annotations

import re
from collections.abc import Collection

from clustertool.config.item import Item
from clustertool.errors import InputError, suggest
from clustertool.model.command.bash_syntax import QUOTES, Scanner
from clustertool.model.command.template import NODE_BUILT_INS, WORD_LISTS, Command, Placeholder


def read_command(item: Item, parameters: Collection[str], built_ins: Collection[str]) -> Command:
    text = item.text()
    if not text.strip():
        raise item.wrong("a command")
    parts: list[str | Placeholder] = []
    done = 0
    scanner = Scanner(text)
    for match, context in scanner.placeholders():
        name, dots, question, on, off = match.groups("")
        is_words = dots or question or (name in WORD_LISTS and name not in parameters)
        problem = ""
        if name not in parameters and name not in built_ins:
            problem = f"is unknown. {suggest(name, [*parameters, *built_ins])}"
        elif context and context not in QUOTES:
            problem = f"cannot be filled safely {context}."
        elif (dots or question) and name not in parameters:
            problem = f"is no parameter. Write {{{{{name}}}}}."
        elif context and is_words:
            problem = "stands for several words. Take it out of the quotes."
        elif (dots or question) and not _stands_alone(match):
            problem = "stands for whole words. Put spaces around it, as in: --sizes {{sizes...}}"
        if problem:
            # Counted in the source, because YAML may have folded the lines.
            earlier = item.source.split(match[0])[: text.count(match[0], 0, match.end())]
            raise item.error(f"{match[0]} {problem}", "".join(earlier).count("\n"))
        place = Placeholder(name, context, bool(dots), (on, off) if question else None)
        parts += [text[done : match.start()], place]
        done = match.end()
    if scanner.open_quote:
        raise item.error(f"the command has a {scanner.open_quote} that is never closed. Close it.")
    return Command(text, (*parts, text[done:]))


def read_node_command(text: str) -> Command:
    """A command for `run-command`."""
    if not text.strip():
        raise InputError("There is no command. Give one, as in --command 'nvidia-smi'.")
    item = Item(text, "--command", "command", quoted=True)
    return read_command(item, (), (*NODE_BUILT_INS, "workdir"))


def _stands_alone(match: re.Match[str]) -> bool:
    before, after = match.string[: match.start()][-1:], match.string[match.end() :][:1]
    return before in " \t\n;&|(" and after in " \t\n;&|)<>"
