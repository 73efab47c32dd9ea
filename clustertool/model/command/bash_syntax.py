"""Just enough of bash's grammar to know a command's words, and what surrounds its placeholders."""

from __future__ import annotations

import functools
import re

QUOTES = ('"', "'", "$'")

_NAME = r"([A-Za-z_](?:[\w.-]*\w)?)"
_FLAG = r"(-[\w.-]*\w)?"
PLACEHOLDER = re.compile(r"\{\{" + _NAME + r"\}\}")
# Also `{{name...}}` and `{{name?--on:--off}}`.
ANY_PLACEHOLDER = re.compile(
    r"\{\{" + _NAME + r"(?:(\.\.\.)|( *\? *)(?=:? *-)" + _FLAG + r"(?: *: *" + _FLAG + r")?)?\}\}"
)

_WORD = re.compile(
    r"""(?:\{\{[^{}]*\}\}|\\.|'[^']*'|"(?:\\[\s\S]|[^"\\])*"|\$\((?:[^()]|\([^()]*\))*\)"""
    r"""|[^\s;&|<>()'"\\])+"""
)
_NEXT_COMMAND = re.compile(r"[;|()]|(?<![<>])&(?!>)|(?<!\\)\n")
_REDIRECTION = re.compile(r"[<>]&?\s*$")
_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()'"\\])+)""")
_NUMERIC_TEST = re.compile(r"\s-(eq|ne|lt|le|gt|ge|v)\s")
_CLOSERS = {"$((": "))", "((": "))", "$[": "]", "${": "}", "$(": ")", "(": ")", "$'": "'"}
_UNSAFE = {
    "`": "inside backticks. Use $(...) instead",
    "${": "inside ${...}. Assign it to a variable first",
    **dict.fromkeys(("$((", "((", "$[", "numeric test"), "in arithmetic. Compute it in the script"),
}


@functools.lru_cache(maxsize=64)
def simple_commands(text: str) -> list[list[re.Match[str]]]:
    """The words of each, as written, without the files of redirections."""
    scanner, done = Scanner(text), 0
    scanner.placeholders()
    commands: list[list[re.Match[str]]] = [[]]
    for word in scanner.words:
        gap, done = text[done : word.start()], word.end()
        if _NEXT_COMMAND.search(gap):
            commands.append([])
        if not _REDIRECTION.search(gap):
            commands[-1].append(word)
    return [words for words in commands if words]


def unquoted(word: str) -> str:
    """What bash makes of a word, but for its expansions."""

    def opened(match: re.Match[str]) -> str:
        return match[1] or match[2] or re.sub(r'\\([\\"$`])', r"\1", match[3] or "")

    return re.sub(r"""\\(.)|'([^']*)'|"((?:\\[\s\S]|[^"\\])*)\"""", opened, word)


class Scanner:
    """Follows just enough of bash's grammar to know what surrounds each placeholder."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._open: list[str] = []
        self._heredocs: list[tuple[str, bool]] = []
        self._found: list[tuple[re.Match[str], str]] = []
        self.words: list[re.Match[str]] = []  # of commands, as far as it has read

    def placeholders(self) -> list[tuple[re.Match[str], str]]:
        """Each with its quote, or with the reason why it cannot be there."""
        while self._at < len(self._text):
            self._step()
        return self._found

    @property
    def open_quote(self) -> str:
        """Only where nothing else is open, since in nested places we may be mistaken."""
        return self._open[0] if self._open in (['"'], ["'"]) else ""

    def _step(self) -> None:
        text, at = self._text, self._at
        inside = self._open[-1] if self._open else ""
        is_new_word = not (self.words and at < self.words[-1].end()) and text[at] != "#"
        if inside in ("", "(", "$(") and is_new_word and (word := _WORD.match(text, at)):
            self.words.append(word)
        if match := ANY_PLACEHOLDER.match(text, at):
            unsafe = [_UNSAFE[opener] for opener in self._open if opener in _UNSAFE]
            quote = inside if inside in QUOTES else ""
            self._found.append((match, unsafe[0] if unsafe else quote))
            self._at = match.end()
        elif text[at] in "\\$" and inside != "'" and (match := ANY_PLACEHOLDER.match(text, at + 1)):
            self._found.append((match, f"right after `{text[at]}`. Remove that character"))
            self._at = match.end()
        elif text[at] == "\\" and inside != "'":
            self._at += 2
        elif inside and text.startswith(closer := _closer(inside), at):
            self._open.pop()
            self._at += len(closer)
        elif inside in ("'", "$'", "`"):
            self._at += 1
        elif inside == '"':
            self._enter(("$((", "$(", "$[", "${", "`"))
        elif inside in _UNSAFE:
            self._enter(("$(", "${", "$'", "(", "'", '"', "`"))
        else:
            self._step_in_commands()

    def _step_in_commands(self) -> None:
        text, at = self._text, self._at
        starts_word = at == 0 or text[at - 1] in " \t\n;&|("
        if text[at] == "#" and starts_word:
            self._at = self._end_of("\n")
        elif text.startswith("<<<", at):
            self._at += 3
        elif match := _HEREDOC.match(text, at):
            self._heredocs.append((re.sub(r"""['"\\]""", "", match[2]), bool(match[1])))
            self._at = match.end()
        elif text[at] == "\n" and self._heredocs:
            self._skip_heredoc(*self._heredocs.pop(0))
        elif starts_word and text.startswith("[[ ", at):
            if _NUMERIC_TEST.search(text, at, self._end_of("]]")):
                self._open.append("numeric test")
            self._at += 2
        else:
            self._enter(("$((", "$(", "$[", "${", "$'", "((", "(", "'", '"', "`"))

    def _enter(self, openers: tuple[str, ...]) -> None:
        opener = next((o for o in openers if self._text.startswith(o, self._at)), "")
        if opener:
            self._open.append(opener)
        self._at += len(opener) or 1

    def _skip_heredoc(self, delimiter: str, indented: bool) -> None:
        indent = r"\t*" if indented else ""
        ending = re.compile(rf"\n{indent}{re.escape(delimiter)}(?=\n|$)")
        last_line = ending.search(self._text, self._at)
        end = last_line.end() if last_line else len(self._text)
        advice = "in a here-document. Pass it as an argument"
        self._found += [(m, advice) for m in ANY_PLACEHOLDER.finditer(self._text, self._at, end)]
        self._at = end

    def _end_of(self, ending: str) -> int:
        found = self._text.find(ending, self._at)
        return found if found >= 0 else len(self._text)


def _closer(opener: str) -> str:
    return "]]" if opener == "numeric test" else _CLOSERS.get(opener, opener)
