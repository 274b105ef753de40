"""Measure each framework with its stock loader and with ours, and rewrite the docs' table.

python benchmarks/frameworks/table.py
"""

import argparse
import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "frameworks.md"
PACKAGES = ("accelerate", "transformers", "lightning", "verl")


def chosen(cases):
    """For this script and those that it runs: all cases, or with --tiny the last."""
    return list(cases)[-1:] if "--tiny" in sys.argv else list(cases)


def measure(package, tiny):
    """The package's rows of the table."""
    # `make test` installs an older transformers for verl, in a folder of its own.
    path = [str(Path(sys.prefix, "overlays", package)), *sys.path]
    command = [sys.executable, HERE / f"{package}_cases.py", *["--tiny"] * tiny]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    output = subprocess.check_output(command, env=variables, text=True)
    return json.loads(output[re.search(r"^\[\s*\{", output, re.MULTILINE).start() :])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    tiny = parser.parse_args().tiny
    lines, named = ["| Framework | Case | Stock | seekloader |", "| --- | --- | --- | --- |"], set()
    for package in chosen(PACKAGES):
        for row in measure(package, tiny):
            name = row["framework"].removesuffix(f" {version(package)}")
            title = "" if name in named else f"{name} {version(package)}"
            named.add(name)
            lines.append(f"| {title} | {row['case']} | {row['stock']} | {row['seekloader']} |")
    table = "\n".join(lines)
    print(table)
    pattern = re.compile(r"(?<=<!-- frameworks -->\n).*?(?=<!-- /frameworks -->)", re.DOTALL)
    if not tiny:
        PAGE.write_text(pattern.sub(lambda _: table + "\n", PAGE.read_text()))


if __name__ == "__main__":
    main()
