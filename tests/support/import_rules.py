"""Two kinds of contract that import-linter lacks. pyproject.toml uses them."""

import graphlib
import sys

from importlinter import Contract, ContractCheck, fields, output


class _Listing(Contract):
    def check(self, graph, verbose):
        breaches = list(self.breaches(graph))
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach)


class Only(_Listing):
    """The sources import only each other, the standard library and what is allowed."""

    source_modules = fields.ListField(subfield=fields.StringField())
    allowed_modules = fields.ListField(subfield=fields.StringField())

    def breaches(self, graph):
        allowed = [*self.source_modules, *self.allowed_modules, *sys.stdlib_module_names]
        prefixes = tuple(f"{name}." for name in allowed)
        for source in self.source_modules:
            for module in sorted({source, *graph.find_descendants(source)}):
                for imported in sorted(graph.find_modules_directly_imported_by(module)):
                    if not f"{imported}.".startswith(prefixes):
                        yield f"{module} -> {imported}"


class NoCycles(_Listing):
    """Between single modules, counting imports inside functions."""

    def breaches(self, graph):
        imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            yield " -> ".join(reversed(error.args[1]))
