"""Measure each framework with its stock loader and with ours, and rewrite the README's table.

python benchmarks/frameworks/table.py
"""

import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
README = HERE.parents[1] / "README.md"
PACKAGES = ("accelerate", "transformers", "lightning", "verl")


def measure(package):
    command = [sys.executable, HERE / f"{package}_cases.py"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output[re.search(r"^\[\s*\{", output, re.MULTILINE).start() :])


def main():
    lines, named = ["| Framework | Case | Stock | seekloader |", "| --- | --- | --- | --- |"], set()
    for package in PACKAGES:
        for row in measure(package):
            name = row["framework"].removesuffix(f" {version(package)}")
            title = "" if name in named else f"{name} {version(package)}"
            named.add(name)
            lines.append(f"| {title} | {row['case']} | {row['stock']} | {row['seekloader']} |")
    table = "\n".join(lines)
    print(table)
    pattern = re.compile(r"(?<=<!-- frameworks -->\n).*?(?=<!-- /frameworks -->)", re.DOTALL)
    README.write_text(pattern.sub(lambda _: table + "\n", README.read_text()))


if __name__ == "__main__":
    main()
