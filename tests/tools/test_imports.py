"""No module needs itself at run time. Imports inside functions count, and those for type checking do not."""

from graphlib import CycleError, TopologicalSorter

import pytest

grimp = pytest.importorskip("grimp")


def test_imports_have_no_cycle():
    graph = grimp.build_graph("ingot", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "ingot.targets.cpu" in imports["ingot.runtime.devices"]  # which a function imports
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as cycle:
        pytest.fail(" imports ".join(reversed(cycle.args[1])))
