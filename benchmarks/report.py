"""Regenerates the tables of docs/performance.md and the README's chart.

    python benchmarks/report.py --images DIR --sentences TSV --llama-cpp DIR [TABLE ...]

Each table stands between two markers in the page, and is whatever its benchmark prints. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from html import escape
from pathlib import Path

HERE = Path(__file__).parent
PAGE, CHART = HERE.parent / "docs/performance.md", HERE.parent / "docs/speed.svg"
COMMANDS = {
    **{name: ["models.py", name, "--images", "--sentences"] for name in ("peers", "floats", "footprint")},
    **{name: [f"{name}.py", "--sentences"] for name in ("unseen", "dropin")},
    "language": ["language.py", "speed", "--sentences", "--llama-cpp"],
    "divergence": ["language.py", "accuracy", "--sentences"],
    "language-footprint": ["language.py", "footprint", "--sentences"],
}
"""Each option is passed on with its value."""


def replace_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(path.name + ".tmp")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)


def chart(cpu: str, table: str) -> str:
    """One bar for each row of the `peers` table: its last column, against a line at 1."""
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:-1]]
    left, top, pitch, unit = 270, 56, 22, 360 / max(1.5, *(float(row[-1]) for row in rows))
    bottom = top + pitch * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{bottom + 28}"',
        '  font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-size="15" font-weight="bold">exact8 over the fastest peer, on the same file</text>',
        f'<text x="12" y="41" fill="#555">ONNX Runtime in either mode, or OpenVINO. {escape(cpu)}</text>',
    ]
    for index, (model, threads, *_, ratio) in enumerate(rows):
        y, length = top + pitch * index, float(ratio) * unit
        title = f"{model}, {threads} thread" + "s" * (threads != "1")
        colour = "#2a6fb0" if float(ratio) >= 1 else "#c8622a"
        parts += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{escape(title)}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.0f}" height="17" fill="{colour}"/>',
            f'<text x="{left + max(length, unit) + 6:.0f}" y="{y + 13}">{ratio}x</text>',
        ]
    parts += [
        f'<path d="M{left + unit:.0f} {top - 4}V{bottom + 2}" stroke="black" stroke-dasharray="3 3"/>',
        f'<text x="{left + unit:.0f}" y="{bottom + 18}" text-anchor="middle">the fastest peer</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"by default all of: {', '.join(COMMANDS)}")
    parser.add_argument("--images", help="a folder of photographs")
    parser.add_argument("--sentences", help="the SST-2 validation set")
    parser.add_argument("--llama-cpp", help="llama.cpp's source, with a native build in its folder `build`")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(COMMANDS):
        parser.error(f"no such table: {', '.join(sorted(unknown))}")
    values = {"--images": options.images, "--sentences": options.sentences, "--llama-cpp": options.llama_cpp}
    names = options.tables or COMMANDS
    if missing := [flag for flag in values if not values[flag] and any(flag in COMMANDS[name] for name in names)]:
        parser.error(f"these tables need {' and '.join(missing)}")
    for name in names:
        script, *words = COMMANDS[name]
        arguments = [f"{word}={values[word]}" if word in values else word for word in words]
        printed = subprocess.check_output([sys.executable, HERE / script, *arguments], text=True)
        print(printed, flush=True)
        cpu, _, tables = printed.strip().partition("\n\n")
        marker = f"<!-- {name} -->"
        before, _, after = PAGE.read_text(encoding="utf-8").split(marker)
        replace_atomically(PAGE, f"{before}{marker}\n\nOn {cpu}:\n\n{tables}\n\n{marker}{after}")
        if name == "peers":
            replace_atomically(CHART, chart(cpu, tables))


if __name__ == "__main__":
    main()
