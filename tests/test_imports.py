"""No file imports itself by way of others, even for types or inside a function."""

from graphlib import TopologicalSorter

import grimp


def test_there_is_no_import_circle():
    graph = grimp.build_graph("seekloader", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "seekloader.core.errors" in imports["seekloader"]  # a type-only import
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
