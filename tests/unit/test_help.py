"""The text of `--help`."""

import shlex

import pytest
from invoke.collection import Collection
from invoke.parser import Parser

from clustertool import tasks

COLLECTION = Collection.from_module(tasks)


@pytest.mark.parametrize("name", sorted(COLLECTION.tasks))
def test_each_flag_is_explained_and_each_example_parses(name):
    task = COLLECTION[name]
    assert [
        flag.name
        for flag in task.get_arguments()
        if not flag.help.endswith(".") and "fab " not in flag.help
    ] == []
    examples = task.__doc__.partition("For example:")[2].strip().splitlines()
    assert examples
    for example in examples:
        words = shlex.split(example.partition(">")[0])[1:]
        (call,) = Parser(COLLECTION.to_contexts()).parse_argv(words)
        assert call.name == name
