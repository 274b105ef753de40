"""Figures as Markdown tables and an SVG chart, and their places in docs/performance.md."""

import math
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import median

from contenders import CONTENDERS, OURS

DOCS = Path(__file__).resolve().parent.parent / "docs"


def table(header, rows):
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def number(value):
    """Three significant digits."""
    digits = 2 - math.floor(math.log10(value)) if value else 0
    return f"{round(value, digits):,.{max(digits, 0)}f}"


def duration(seconds):
    if math.isnan(seconds):
        return "no state"
    return f"{number(seconds)} s" if seconds >= 1 else f"{number(seconds * 1e3)} ms"


def memory(size):
    return f"{number(size / 1e6)} MB" if size >= 1e6 else "under 1 MB"


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = {"torch": "torch", "torchdata": "torchdata", "Grain": "grain", "SPDL": "spdl_core"}
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of an "
        f"{model[1] if model else platform.machine()}, with no GPU, on Linux and Python "
        f"{platform.python_version()}.\nVersions: "
        + ", ".join(f"{name} {version(package)}" for name, package in packages.items())
        + "."
    )


def throughput(results):
    """`results` has each workload's title, and each contender's rate in each round."""
    rows = []
    for title, rounds in results.items():
        rates = {name: median(values) for name, values in rounds.items()}
        best = max((name for name in rates if name != OURS), key=rates.get)
        ratios = [ours / theirs for ours, theirs in zip(rounds[OURS], rounds[best], strict=True)]
        cells = [number(rates[name]) if name in rates else "" for name in CONTENDERS]
        ratio = f"**{rates[OURS] / rates[best]:.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([title, *cells, f"{rates[OURS] / rates['torch']:.2f}", ratio])
    return table(["Batches a second", *CONTENDERS, "Ours / torch", "Ours / fastest peer"], rows)


def limit(results):
    rows = [
        [title, number(ours), number(most), f"{ours / most:.2f}"]
        for title, (ours, most) in results.items()
    ]
    return table(["Batches a second", OURS, "No loader", "Ours / no loader"], rows)


def waits(results):
    rows = [
        [name, duration(middle), duration(end), f"{end / middle:.1f}"]
        for name, (middle, end) in results.items()
    ]
    return table(["Wait for a batch", "In mid-epoch", "At an epoch's end", "Ratio"], rows)


def in_flight(title, rates, most=None):
    best = max(rate for name, rate in rates.items() if not name.startswith(OURS))
    rows = [
        [name, number(rate), f"{rate / best:.2f}", *([f"{rate / most:.2f}"] if most else [])]
        for name, rate in rates.items()
    ]
    limit = [f"Of the limit, {most:,.0f}"] if most else []
    return table([title, "Rows a second", "Of the fastest peer", *limit], rows)


def strings(results):
    (of_list, threads), (_, workers) = results[OURS], results["torch"]
    return (
        f"A list of 2 million strings takes {memory(of_list)}. After a quarter of an epoch, it and "
        f"the loader take {memory(threads)} with\n`concurrency=8`, and {memory(workers)} with 8 of "
        f"torch's workers: a ratio of **{threads / workers:.2f}**."
    )


def streams(results):
    rows = [
        [
            title,
            number(rates[OURS]),
            number(peer := rates["torchdata"]),
            f"{rates[OURS] / peer:.2f}",
        ]
        for title, rates in results.items()
    ]
    return table(["Rows a second", OURS, "torchdata", "Ratio"], rows)


def growth(results):
    rows = [
        [
            f"{name}, 10^{round(math.log10(size))} rows",
            duration(start),
            duration(resume),
            memory(peak),
        ]
        for size, found in results.items()
        for name, (start, resume, peak) in found.items()
    ]
    return table(["", "First batch", "Resume", "Added memory"], rows)


def shuffle(results):
    rows = [
        [name, duration(took), f"{results['torch'] / took:.2f}"] for name, took in results.items()
    ]
    return table(["`RandomSampler`, 10^7 indices", "One epoch", "Speed / torch's"], rows)


def chart(results):
    """A panel of bars for each workload, each on its own scale."""
    width, height, parts = 420, 160, []
    for panel, (title, rounds) in enumerate(results.items()):
        left, top = 16 + width * (panel % 2), 56 + height * (panel // 2)
        rates = {name: median(values) for name, values in rounds.items()}
        parts.append(f'<text x="{left}" y="{top}" font-weight="bold">{title}</text>')
        for row, (name, rate) in enumerate(rates.items()):
            y, length = top + 10 + 20 * row, 230 * rate / max(rates.values())
            fill = 'fill="#0b6bcb"' if name == OURS else 'fill="#aab2bd"'
            parts += [
                f'<text x="{left + 104}" y="{y + 12}" text-anchor="end">{name}</text>',
                f'<rect x="{left + 110}" y="{y}" width="{length:.0f}" height="15" {fill}/>',
                f'<text x="{left + 115 + length:.1f}" y="{y + 12}">{number(rate)}</text>',
            ]
    size = f'width="{2 * width + 16}" height="{height * math.ceil(len(results) / 2) + 10}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" '
            'font-size="12" fill="#1f2328">',
            f'<rect {size} fill="white"/>',
            '<text x="16" y="26" font-size="15">Batches a second (longer is better)</text>',
            *parts,
            "</svg>\n",
        ]
    )


def write(sections, svg):
    page = DOCS / "performance.md"
    text = page.read_text()
    for name, content in sections.items():
        before, rest = text.split(f"<!-- {name} -->")
        after = rest.split(f"<!-- /{name} -->")[1]
        text = f"{before}<!-- {name} -->\n\n{content}\n\n<!-- /{name} -->{after}"
    page.write_text(text)
    if svg:
        (DOCS / "performance.svg").write_text(svg)
