"""`exact8 explain`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from exact8.hub import model_path

from .folders import language_folder, workload
from .options import DataOptions, Inputs, Json, LoadOptions, ModelOrFolder, Seed, SizeOptions
from .output import print_fields, print_json, print_wide_table, shapes_line, shapes_of
from .samples import given_or_generated


def explain(
    model: ModelOrFolder,
    inputs: Inputs = None,
    sizes: SizeOptions = None,
    seed: Seed = 0,
    *,
    data: DataOptions,
    load: LoadOptions,
    as_json: Json = False,
) -> None:
    """Show each step of a run: its nodes, kernel, kind, time and roofline, and why it is not in int8."""
    if folder := language_folder(model, data, load.input_names, load.output_names):
        work = workload(loaded := folder.load(load.threads), inputs, sizes, seed, prompt=128, answer=1)
        (context := loaded.new_context()).feed(work.prompt)
        steps, shapes = context._explain(work.answer), work.shapes()
        line = f"{len(work.answer)} token(s) at once, after {len(work.prompt)}"
    else:
        session = load.session(model_path(model))
        feeds = given_or_generated(session, inputs, sizes, seed, data.preparation(model))
        steps, shapes, line = session.explain(feeds), shapes_of(feeds), shapes_line(feeds)
    total = sum(step.seconds for step in steps)
    shares = [step.seconds / total if total else 0.0 for step in steps]
    kinds: dict[str, float] = defaultdict(float)
    for step, share in zip(steps, shares, strict=True):
        kinds[step.kind] += share
    if as_json:
        listed = [asdict(step) | {"share": share} for step, share in zip(steps, shares, strict=True)]
        print_json({"model": model, "inputs": shapes, "seconds": total, "kinds": kinds, "steps": listed})
        return

    marks: dict[str, str] = {}

    def marked(text: str, remark: str) -> str:
        """Remarks are long and repeat, so each stands once, under the table."""
        return f"{text} {marks.setdefault(remark, f'({len(marks) + 1})')}" if remark else text

    rows = [
        [
            number, marked(*step.kernel.partition(", ")[::2]), marked(step.kind, step.note), f"{share:.1%}",
            f"{step.seconds * 1e6:.0f}", f"{step.least_seconds * 1e6:.0f}", _brief(step.nodes),
        ]
        for number, (step, share) in enumerate(zip(steps, shares, strict=True), 1)
    ]  # fmt: skip
    headings = ["Step", "Kernel", "Kind", "Time", "µs", "Least", "Nodes"]
    print_wide_table(headings, rows, numbers=["Step", "Time", "µs", "Least"])
    summary = {"inputs": line, "time": f"{total * 1e3:.3f} ms in {len(steps)} steps"}
    summary["least"] = f"{sum(step.least_seconds for step in steps) * 1e3:.3f} ms, by its multiplies and its bytes"
    summary |= {kind: f"{share:.1%}" for kind, share in kinds.items()}
    summary |= {mark: remark for remark, mark in marks.items()}
    remarks = dict.fromkeys(remark for step in steps for remark in step.remarks)
    print_fields(summary | {f"note {number}": remark for number, remark in enumerate(remarks, 1)})


def _brief(names: Sequence[str]) -> str:
    """Exporters name nodes like paths. A folder is shown only where it changes."""
    shown, previous = [], None
    for name in names:
        folder, _, leaf = name.rpartition("/")
        shown.append(leaf if folder == previous else name)
        previous = folder
    return ", ".join(shown)
