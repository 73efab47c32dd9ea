"""Placeholders, checked by running what they become in real bash."""

import os
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from clustertool import InputError
from clustertool.config.command import read_command
from clustertool.config.item import Item

EVERY_PLACE = r"""
# it's a comment, with {{nothing}} in it
cat >/dev/null <<-'END'
	an open ' quote
	END
x={{v}}; printf '%s\0' {{v}} "a{{v}}" 'b{{v}}' $'\x63{{v}}' "$x" \'{{v}} "it's {{v}}" {{args}}
printf '%s\0' "$(printf %s {{v}} '{{v}}' "{{v}}" .)" ${#x}{{v}} >/dev/null
[[ {{v}} == "$x" ]] && (printf '%s\0' $((1 << 2)){{v}}) <<< {{v}}
"""


def parse(text, *names):
    return read_command(Item(text, "s.yaml:1", quoted=True), names, ["args"])


def bash(script, env, folder):
    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | env, cwd=folder, capture_output=True
    )
    assert done.stderr == b""
    return done.stdout.decode().split("\0")[:-1]


@given(st.text(st.sampled_from("a é*?'\"`$(){}[]\\;&|<>#!~\n\t-="), max_size=12))
@example("$(touch pwned)")
@example("'; touch pwned; '")
@example("{{v}}")
def test_a_value_arrives_exactly_wherever_it_stands(tmp_path_factory, value):
    folder = tmp_path_factory.mktemp("bash")
    command = parse(EVERY_PLACE, "v")
    expected = [prefix + value for prefix in ("", "a", "b", "c", "", "'", "it's ", "--v=", "4")]
    assert bash(*command.script({"v": value}), folder) == expected
    assert bash(command.filled({"v": value}, {}), {}, folder) == expected
    assert not os.listdir(folder)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("cat <<EOF\n{{v}}\nEOF", "here-document"),
        ("cat <<A <<'B'\nA\n{{v}}\nB", "here-document"),
        ("echo `echo {{v}}`", "backticks"),
        ('echo "`echo {{v}}`"', "backticks"),
        ("echo $(( {{v}} + 1 ))", "arithmetic"),
        ('echo "$(( (1 + 2) * {{v}} ))"', "arithmetic"),
        ("(( {{v}} > 1 )) && ls", "arithmetic"),
        ("echo $[{{v}}]", "arithmetic"),
        ("[[ {{v}} -gt 1 ]]", "arithmetic"),
        ("echo ${x:{{v}}}", "inside ${...}"),
        ("echo ${{v}}", "right after `$`"),
        ('echo "{{args}}"', "out of the quotes"),
        ("echo '{{args}}'", "out of the quotes"),
    ],
)
def test_a_place_that_cannot_be_safe_is_refused(text, reason):
    with pytest.raises(InputError) as refusal:
        parse(text, "v")
    assert reason in str(refusal.value)


@pytest.mark.parametrize("text", ["docker ps -f '{{.Names}}'", "awk '{{ print }}'", "echo {a,{b}}"])
def test_other_braces_are_left_alone(text):
    assert parse(text).script({}) == (text, {})


def test_names_hold_dots_and_hyphens_and_a_parameter_outranks_a_built_in(tmp_path):
    command = parse(r"printf '%s\0' {{a.b-c}} {{args}}", "a.b-c", "args")
    assert bash(*command.script({"a.b-c": "1", "args": "mine"}), tmp_path) == ["1", "mine"]
