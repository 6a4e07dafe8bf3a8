"""A tensor that would be copied whole to an output, such as a decoder's keys, is computed there instead."""

from __future__ import annotations

from exact8.sizes import same

from ..operations import Elementwise, Placement, PlanOperation, Scattering, Staged
from .dataflow import Dataflow


def result_in_place(copy: PlanOperation, flow: Dataflow) -> PlanOperation | None:
    if not isinstance(copy, Elementwise) or (source := copy.stage.formula.loaded) is None:
        return None
    out, writers = copy.stage.out, flow.writers(source.ref)
    # Only a stage gives every NaN the one pattern that the copy would.
    if out.ref.buffer < 0 or not _are_stages(writers, flow):
        return None
    return Placement(source.ref, out.ref) if same(source.size, out.size) and flow.is_movable(source) else None


def _are_stages(writers: list[PlanOperation], flow: Dataflow) -> bool:
    sources = [each for x in writers for each in (flow.writers(x.updates) or [x] if isinstance(x, Scattering) else [x])]
    return bool(sources) and all(isinstance(source, Staged) for source in sources)
