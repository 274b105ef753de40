"""No file imports itself by way of others, even for types, inside a function or by name."""

import re
from graphlib import TopologicalSorter
from importlib.util import find_spec
from pathlib import Path

import grimp


def test_there_is_no_import_circle():
    graph = grimp.build_graph("seekloader", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    root = Path(find_spec("seekloader").origin).parent
    for path in root.rglob("*.py"):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        by_name = re.findall(r'import_module\("(seekloader[\w.]*)"', path.read_text())
        imports[name.removesuffix(".__init__")].update(by_name)
    assert "seekloader.errors" in imports["seekloader"]  # a type-only import
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
