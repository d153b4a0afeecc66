"""Choosing the background: it is built, audited, and doubled for as long as it is too far off and may grow."""

from fedlens.data.site_rows import Plan
from fedlens.explain.game import Background
from fedlens.federation.federation import Federation
from fedlens.federation.stages import stage
from fedlens.results.summary import Fidelity, TriedSize
from fedlens.tables.background.building import BackgroundSettings, Builder
from fedlens.tables.background.copies import copy_counts
from fedlens.tables.background.fcm import membership_sums
from fedlens.tables.background.sketch import Sketch
from fedlens.tables.evidence.audit import PROBES, Audit
from fedlens.tables.models.model import Predictor


@stage("background", [membership_sums, copy_counts], title="Building the background")
def choose_background(
    federation: Federation,
    *,
    plan: Plan,
    predictor: Predictor,
    sketch: Sketch | None,
    people: int,
    audit: Audit | None,
    settings: BackgroundSettings,
) -> tuple[Background, Fidelity]:
    builder = Builder(federation, plan, sketch, people)
    size, largest = min(settings.size, builder.largest), min(settings.max_size, builder.largest)
    # A sketch with privacy noise in it does not hold the detail for more points.
    may_grow = settings.method != "fcm" and federation.allows(copy_counts)
    background = candidate = builder.build(settings.method, size)
    error, tried = None, []
    while audit and (found := audit.error(predictor, candidate)) is not None:
        tried.append(TriedSize(size=len(candidate.points), relative_error=found))
        federation.progress.say(
            f"With {len(candidate.points)} points, the audit finds a relative error of {found:.3f}."
        )
        if error is None or found < error:
            background, error = candidate, found
        if found <= settings.tolerance or size >= largest or not may_grow:
            break
        size = min(2 * size, largest)
        candidate = builder.build(settings.method, size)
    points = len(background.points)
    if builder.largest <= size and (size < settings.size or (error or 0) > settings.tolerance):
        federation.progress.note(f"The background has {points} points; the number of rows allows no more.")
    fidelity = Fidelity(relative_error=error, background_size=points)
    if audit:
        fidelity.update({"probes": PROBES, "audit_noise": audit.noise, "tried": tried})
    return background, fidelity
