"""The structure of a bash script: which command stands in which pipeline, chain or loop. No I/O.

It refuses nothing, since bash has already run the text.
"""

from __future__ import annotations

import bisect
import re
from typing import Iterator

_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_REDIRECTION = re.compile(r"(?:\d+|\{\w+\})?(<<<|<<-?|<[>&]|>[>&|]|[<>](?!\())|&>>?")
_OPERATOR = re.compile(r"&&|\|\||\|&|;;&?|;&|[;&|()\n]")
_PLAIN = re.compile(r"[^ \t\n;&|()<>\\'\"`$]+")
_KEYWORD = re.compile(r"(?:[a-z]+|[{}!]|\[\[|\]\])(?=[\s;&|()<>]|$)")
_QUOTED = re.compile(r"\\.|'[^']*'?|\$'(?:\\.|[^'\\])*'?", re.S)
_BACKTICKS = re.compile(r"`((?:\\.|[^`\\])*)`?", re.S)
_PARENTHESES = re.compile(r"\([ \t]*\)")
_EXPANDED = re.compile(r"\\([$`\\])|\$(?:\{[^}]*\}|\w+|[@*])")
_CLOSERS = {"then", "elif", "else", "fi", "do", "done", "esac", "}"}
_CASE_ENDS = (";;", ";&", ";;&")
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(\[[^]]*\])?\+?=")


class SyntaxNode:
    """A `list` holds chains, a `chain` pipelines, and a `pipeline` its stages.

    A stage is a `command`, `subshell`, `group`, `if`, `while`, `until`, `for`, `case` or
    `function`. These hold lists, but a command holds its `substitution`s and a function its body.
    """

    def __init__(self, kind: str, parent: SyntaxNode | None, start: int) -> None:
        self.kind, self.parent = kind, parent
        self.start = self.end = start  # in the text
        self.children: list[SyntaxNode] = []
        self.words: list[str] = []  # as written, without redirections
        self.input_file = self.input_text = ""  # after `<`; and after `<<<`, or a here-document
        self.operators: list[str] = []  # between a chain's pipelines
        self.is_background = self.is_negated = self.is_condition = False
        self.place = len(parent.children) if parent else 0
        if parent:
            parent.children.append(self)

    @property
    def later(self) -> list[SyntaxNode]:
        return self.parent.children[self.place + 1 :] if self.parent else []

    @property
    def name(self) -> str:
        """A command's first word after its assignments."""
        return next((word for word in self.words if not ASSIGNMENT.match(word)), "")

    def commands(self) -> Iterator[SyntaxNode]:
        if self.kind == "command":
            yield self
        for child in self.children:
            yield from child.commands()

    def ancestors(self) -> Iterator[SyntaxNode]:
        node = self.parent
        while node:
            yield node
            node = node.parent


class Script:
    def __init__(self, text: str) -> None:
        self.text = text
        self.root = _Parser(text).everything(None)
        self._breaks = [found.start() for found in re.finditer("\n", text)]

    def line_at(self, offset: int) -> int:
        return bisect.bisect_left(self._breaks, offset) + 1


class _Parser:
    def __init__(self, text: str, at: int = 0) -> None:
        self._text, self._at = text, at
        # Here-documents that start on the next line: the command, the operator and its word.
        self._documents: list[tuple[SyntaxNode, str, str]] = []

    def everything(self, parent: SyntaxNode | None) -> SyntaxNode:
        root = self._list(parent)
        while self._at < len(self._text):  # past a stray closing word
            self._at += len(self._peek()) or 1
            self._chains(root)
        return root

    def _list(self, parent: SyntaxNode | None, is_condition: bool = False) -> SyntaxNode:
        node = SyntaxNode("list", parent, self._at)
        node.is_condition = is_condition
        self._chains(node)
        return node

    def _chains(self, parent: SyntaxNode) -> None:
        while True:
            self._skip_lines()
            token, before = self._peek(), self._at
            if before >= len(self._text) or token in _CLOSERS or token in (")", *_CASE_ENDS):
                break
            chain = SyntaxNode("chain", parent, before)
            self._pipeline(chain)
            while operator := self._take("&&", "||"):
                chain.operators.append(operator)
                self._skip_lines()
                self._pipeline(chain)
            chain.end = self._at
            chain.is_background = self._take("&", ";") == "&"
            self._at = max(self._at, before + 1)
        parent.end = self._at

    def _pipeline(self, parent: SyntaxNode) -> None:
        node = SyntaxNode("pipeline", parent, self._at)
        while prefix := self._take("!", "time"):
            node.is_negated ^= prefix == "!"
            self._peek()
            self._at += 3 * self._text.startswith("-p ", self._at)
        self._stage(node)
        while self._take("|", "|&"):
            self._skip_lines()
            self._stage(node)

    def _stage(self, parent: SyntaxNode) -> None:
        token = self._peek()
        node = SyntaxNode("command", parent, self._at)
        if self._text.startswith("((", self._at) and self._arithmetic(node):
            node.words = ["((", self._text[node.start : self._at]]
        elif self._take("(", "{"):
            node.kind = "subshell" if token == "(" else "group"
            self._list(node)
            self._take(")", "}")
        elif token in ("if", "while", "until"):
            node.kind = token
            while opener := self._take(*("if", "elif", "then", "else", "while", "until", "do")):
                self._list(node, is_condition=opener not in ("then", "else", "do"))
            self._take("fi", "done")
        elif self._take("for", "select"):
            self._for(node)
        elif self._take("case"):
            self._case(node)
        elif self._take("[["):
            self._test(node)
        else:
            self._command(node, is_function=bool(self._take("function")))
            return
        while self._redirection(node):
            pass

    def _command(self, node: SyntaxNode, is_function: bool) -> None:
        while not (is_function and node.words):
            if not self._redirection(node):
                if not (word := self._word(node)):
                    break
                node.words.append(word)
            node.end = self._at
        self._peek()
        parentheses = _PARENTHESES.match(self._text, self._at)
        if is_function or (parentheses and len(node.words) == 1):
            node.kind, self._at = "function", parentheses.end() if parentheses else self._at
            self._skip_lines()
            self._stage(node)

    def _for(self, node: SyntaxNode) -> None:
        node.kind = "for"
        self._peek()
        if not (self._text.startswith("((", self._at) and self._arithmetic(node)):
            self._word(node)
            self._skip_lines()
            if self._take("in"):
                while self._word(node):
                    pass
        self._take(";")
        self._skip_lines()
        self._take("do", "{")
        self._list(node)
        self._take("done", "}")

    def _case(self, node: SyntaxNode) -> None:
        node.kind, node.words = "case", [self._word(node)]
        self._skip_lines()
        self._take("in")
        self._skip_lines()
        while not self._take("esac"):
            self._take("(")
            while self._word(node) or self._take("|"):
                pass
            if not self._take(")"):
                return
            self._list(node)
            self._take(*_CASE_ENDS)
            self._skip_lines()

    def _test(self, node: SyntaxNode) -> None:
        node.words = ["[["]
        while self._at < len(self._text) and not self._take("]]"):
            if word := self._word(node):
                node.words.append(word)
            else:
                self._at += 1
        node.end = self._at

    def _redirection(self, node: SyntaxNode) -> bool:
        self._peek()
        if not (found := _REDIRECTION.match(self._text, self._at)):
            return False
        self._at = found.end()
        target = self._word(node)
        if found[1] in ("<<", "<<-"):
            self._documents.append((node, found[1], target))
        elif found[0] == "<":
            node.input_file = target
        elif found[0] == "<<<" and target.startswith(("'", '"')):
            node.input_text = target[1:-1] if target[0] == "'" else _as_expanded(target[1:-1])
        return True

    def _word(self, node: SyntaxNode) -> str:
        self._peek()
        text, start = self._text, self._at
        while self._at < len(text):
            if found := _PLAIN.match(text, self._at):
                self._at = found.end()
            elif text.startswith(("<(", ">("), self._at):
                self._substitution(node)
            elif text[self._at] == "(" and self._at > start and text[self._at - 1] in "=?*+@!":
                self._enclosed(node, "(", ")", has_comments=text[self._at - 1] == "=")
            elif text[self._at] in "\\'\"`$":
                self._special(node)
            else:
                break
        return text[start : self._at].replace("\\\n", "")

    def _special(self, node: SyntaxNode, is_quoted: bool = False) -> None:
        """Goes past a quotation or an expansion, or else one character."""
        text, at = self._text, self._at
        if (not is_quoted or text[at] == "\\") and (found := _QUOTED.match(text, at)):
            self._at = found.end()
        elif found := _BACKTICKS.match(text, at):
            _Parser(text[: found.end(1)], at + 1).everything(SyntaxNode("substitution", node, at))
            self._at = found.end()
        elif text.startswith("$((", at) and self._arithmetic(node, skip=1):
            pass
        elif text.startswith("$(", at):
            self._substitution(node)
        elif text.startswith("${", at):
            self._at += 1
            self._enclosed(node, "", "}", is_quoted=is_quoted)
        elif text[at] == '"':
            self._enclosed(node, "", '"', is_quoted=True)
        else:
            self._at += 2 if text.startswith("$$", at) else 1

    def _enclosed(
        self,
        node: SyntaxNode,
        opener: str,
        closer: str,
        is_quoted: bool = False,
        has_comments: bool = False,
    ) -> None:
        text, depth = self._text, 1
        self._at += 1
        while self._at < len(text) and depth:
            character = text[self._at]
            if character in (opener, closer):
                depth += 1 if character == opener else -1
                self._at += 1
            elif has_comments and character == "#" and text[self._at - 1] in " \t\n(":
                self._peek()
            else:
                self._special(node, is_quoted and not (closer == "}" and self._is_closed_quote()))

    def _is_closed_quote(self) -> bool:
        """Within "${...}", bash pairs single quotes."""
        return self._text[self._at] == "'" and "'" in self._text[self._at + 1 :].partition("\n")[0]

    def _arithmetic(self, node: SyntaxNode, skip: int = 0) -> bool:
        """False for a subshell in a subshell, which begins alike."""
        start, count = self._at, len(node.children)
        self._at += skip + 1
        self._enclosed(node, "(", ")")
        if self._text.startswith(")", self._at):
            node.end = self._at = self._at + 1
            return True
        self._at = start
        del node.children[count:]
        return False

    def _substitution(self, parent: SyntaxNode) -> None:
        node = SyntaxNode("substitution", parent, self._at)
        self._at += 2
        self._list(node)
        self._take(")")

    def _peek(self) -> str:
        """Goes past blanks and a comment. Returns the operator, or what may be a keyword."""
        blank = _BLANK.match(self._text, self._at)
        self._at = blank.end() if blank else self._at
        if self._text.startswith("&>", self._at):
            return ""
        found = _OPERATOR.match(self._text, self._at) or _KEYWORD.match(self._text, self._at)
        return found[0] if found else ""

    def _take(self, *tokens: str) -> str:
        token = self._peek()
        if token not in tokens:
            return ""
        self._at += len(token)
        return token

    def _skip_lines(self) -> None:
        while self._take("\n"):
            for node, operator, word in self._documents:
                last_line, tabs = re.sub(r"['\"\\]", "", word), "\t*" * (operator == "<<-")
                end = re.compile(f"^{tabs}{re.escape(last_line)}$", re.M).search(
                    self._text, self._at
                )
                text = self._text[self._at : end.start() if end else None]
                node.input_text = _as_expanded(text) if last_line == word else text
                self._at = end.end() if end else len(self._text)
            self._documents = []


def _as_expanded(text: str) -> str:
    """Text in double quotes or the like, with a `$(...)` for each value that is not known."""
    return _EXPANDED.sub(lambda found: found[1] or "$(:)", text)
