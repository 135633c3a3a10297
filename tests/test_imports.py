"""The package's modules import each other in one direction."""

import graphlib

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("turnout", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "turnout.dsl.core.layout" in imports["turnout.dsl.core.swizzle"]
    graphlib.TopologicalSorter(imports).prepare()  # Its error lists the cycle.
