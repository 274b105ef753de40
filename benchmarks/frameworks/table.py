"""Measure each framework with its stock loader and with ours, and put what differs in the docs.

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


def table_of(rows):
    lines, named = ["| Framework | Case | Stock | seekloader |", "| --- | --- | --- | --- |"], set()
    for row in rows:
        title = "" if row["framework"] in named else row["framework"]
        named.add(title)
        lines.append(f"| {title} | {row['case']} | {row['stock']} | {row['seekloader']} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    tiny = parser.parse_args().tiny
    rows = []
    for package in chosen(PACKAGES):
        suffix = f" {version(package)}"
        for row in measure(package, tiny):
            rows.append({**row, "framework": row["framework"].removesuffix(suffix) + suffix})
    print(table_of(rows))
    table = table_of([row for row in rows if row["stock"] != row["seekloader"]])
    pattern = re.compile(r"(?<=<!-- frameworks -->\n).*?(?=<!-- /frameworks -->)", re.DOTALL)
    if not tiny:
        PAGE.write_text(pattern.sub(lambda _: table + "\n", PAGE.read_text()))


if __name__ == "__main__":
    main()
