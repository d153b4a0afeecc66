"""The sums that sharpen what the counts of scores have shown: calibration, and the AUROC of two classes."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fedlens.arrays import Array, plain
from fedlens.data.holdout import rows_per_person
from fedlens.evaluation.calibration import Line, first_line, with_calibration
from fedlens.evaluation.held_out import Estimate
from fedlens.evaluation.intervals import GroupMetrics, group_metrics
from fedlens.evaluation.ranks import Ranks
from fedlens.federation import Blurred, Federation, Site, Sum, step
from fedlens.privacy.cells import one_persons_part
from fedlens.tables.evidence.outcomes import Groups, Scored

_STEPS = 3  # of Newton's method, at most


@step(
    "sums of held-out rows' probabilities, of their squared errors and of their ranks", {"totals": Blurred("groups 5")}
)
def calibration_sums(site: Site, *, scored: Scored, groups: Groups, ranks: list[Ranks | None]) -> Sum:
    parts, totals, one_person = groups.outcomes(site, scored), [], []
    for part, own in zip(parts, ranks, strict=True):
        ranked = own.terms(part.margins, part.y) if own else np.zeros((1, 2))
        totals.append([*part.calibration_terms().sum(axis=0), *ranked.sum(axis=0)])
        one_person.append([1, 1, 1, *one_persons_part(ranked)])
    return Sum(
        {"totals": totals}, parts[0].people, {"totals": np.array(one_person) * rows_per_person(parts[0].persons)}
    )


@step("the gradient of a regression of held-out rows' outcomes on their log-odds", {"gradients": Blurred("groups 2")})
def line_gradients(site: Site, *, scored: Scored, groups: Groups, lines: list[Line | None]) -> Sum:
    parts = groups.outcomes(site, scored)
    gradients = [
        line.terms(part.margins, part.y).sum(axis=0) if line else np.zeros(2)
        for part, line in zip(parts, lines, strict=True)
    ]
    return Sum({"gradients": gradients}, parts[0].people, {"gradients": rows_per_person(parts[0].persons)})


def _fitted_lines(
    federation: Federation, scored: Scored, groups: Groups, estimates: Sequence[Estimate]
) -> list[Line | None]:
    """A line has settled once its step is within its standard error, and is not asked about again."""
    lines = moving = [first_line(one.sums) for one in estimates]
    for _ in range(_STEPS):
        if not any(moving):
            break
        asked = [one and Line(**one) for one in federation.once("lines", partial(plain, moving))]
        gradients: Array = federation.sum(line_gradients(scored=scored, groups=groups, lines=asked))["gradients"]
        moving = [None] * len(lines)
        for at, line in enumerate(asked):
            if line:
                lines[at] = after = line.stepped(estimates[at].sums["scores"][0], gradients[at])
                moving[at] = after if after and abs(after.slope - line.slope) > after.error else None
    return lines


def all_metrics(
    federation: Federation, scored: Scored, groups: Groups, estimates: Sequence[Estimate]
) -> list[GroupMetrics]:
    target = scored.plan.columns.target
    found = [group_metrics(one.sums, target.unit, one.noisy) for one in estimates]
    if not target.classes or not estimates[0].sums:
        return found
    seen = federation.once("ranks", lambda: plain([Ranks.of(one.sums) for one in estimates]))
    ranks = [one and Ranks(**one) for one in seen]
    lines = _fitted_lines(federation, scored, groups, estimates)
    totals = federation.sum(calibration_sums(scored=scored, groups=groups, ranks=ranks))["totals"]
    for at, (estimate, own) in enumerate(zip(estimates, ranks, strict=True)):
        if found[at]["rows"]:
            found[at] = with_calibration(found[at], estimate.sums, lines[at], totals[at, :3], federation.blur)
            found[at] = own.corrected(found[at], estimate.sums, totals[at, 3:]) if own else found[at]
    return found
