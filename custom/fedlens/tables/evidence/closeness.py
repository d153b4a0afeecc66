"""Bringing the background's explanations close to those of the pooled rows, as far as the audit shows a gain."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fedlens.arrays import Rng, seeded
from fedlens.explain.game import Background
from fedlens.federation import Federation, stage
from fedlens.results.summary import Fidelity, TriedSize
from fedlens.tables.background.building import BackgroundSettings, build_background, most_points
from fedlens.tables.background.copies import copy_counts
from fedlens.tables.background.fitting import Fitter
from fedlens.tables.background.pooled import Pooled, Question, ask_sites, fit_sums, share_of_rows
from fedlens.tables.background.sketch import Sketch
from fedlens.tables.background.variants import Variants
from fedlens.tables.evidence.audit import PROBES, Audit, run_audit
from fedlens.tables.models.model import Study

_GAINS_PER_POINT, _EVALUATIONS_PER_POINT = 120, 240_000  # that the sites give for each point of the first size
_FEWEST_PROBES, _MOST_PROBES = 8, 400
_LEAST_GAIN = 0.9  # a larger background must have at most this share of the error


@dataclass(frozen=True)
class Chosen:
    background: Background
    fidelity: Fidelity
    audit: Audit | None = None


def choose_background(
    federation: Federation,
    study: Study,
    sketch: Sketch | None,
    variants: Variants,
    settings: BackgroundSettings,
    *,
    audited: bool,
) -> Chosen:
    """The published method is audited as it is. So is a private background, since a fit would cost budget."""
    fitted = audited and settings.method != "fcm" and federation.allows(fit_sums)
    background = build_background(
        federation, study=study, sketch=sketch, method=settings.method, size=settings.size, rough=fitted
    )
    audit = run_audit(federation, study=study, variants=variants, sketch=sketch) if audited else None
    tried = list[TriedSize]()
    if audit and sketch and fitted:
        background, tried = fit_background(
            federation, study=study, variants=variants, sketch=sketch, start=background, audit=audit, settings=settings
        )
    elif audit and (error := audit.error(study.predictor, background)) is not None:
        tried = [TriedSize(size=len(background.points), relative_error=error, fitted=False, kept=True)]
    error = next((one["relative_error"] for one in tried if one["kept"]), None)
    points, most = len(background.points), most_points(federation, study.people)
    if most < settings.size or (most <= points and (error or 0) > settings.tolerance):
        federation.progress.note(f"The background has {points} points; the number of rows allows no more.")
    fidelity = Fidelity(relative_error=error, background_size=points)
    if audit:
        fidelity.update({"probes": PROBES, "audit_noise": audit.noise(study.predictor, background), "tried": tried})
    if study.predictor.counted(study.output):
        counted = audit.counted_error(study.predictor, background) if audit else None
        fidelity.update({"relative_error": counted, "background_error": error})
    return Chosen(background, fidelity, audit)


@stage("fit", [fit_sums, copy_counts], title="Fitting the background to them")
def fit_background(
    federation: Federation,
    *,
    study: Study,
    variants: Variants,
    sketch: Sketch,
    start: Background,
    audit: Audit,
    settings: BackgroundSettings,
) -> tuple[Background, list[TriedSize]]:
    """The probes of the fit are other than the audit's, which only decides when to stop."""
    rng = seeded("fit", federation.seed)
    most = most_points(federation, study.people)
    tried = list[TriedSize]()
    size, largest = min(settings.size, most), min(settings.max_size, most)

    def audited(background: Background, fitted: bool) -> float | None:
        error = federation.once("error", partial(audit.error, study.predictor, background))
        if error is not None:
            tried.append(TriedSize(size=len(background.points), relative_error=error, fitted=fitted, kept=False))
            how = "Fitted with" if fitted else "Before the fit, with"
            federation.progress.say(f"{how} {len(background.points)} points, the background's error is {error:.3f}.")
        return error

    if (error := audited(start, fitted=False)) is None:
        return start, tried
    fitter = Fitter(federation, study, variants, sketch, _gains_to_fit(federation, study, variants, start, rng), start)
    best, kept, wanted = start, tried[0], error
    while (found := audited(candidate := fitter.fitted(size, rng), fitted=True)) is not None:
        if found < wanted:
            best, kept, wanted = candidate, tried[-1], _LEAST_GAIN * found
        elif size > settings.size:
            break
        if (kept["relative_error"] <= settings.tolerance) or size >= largest:
            break
        size = min(2 * size, largest)
    kept["kept"] = True
    return best, tried


def _gains_to_fit(federation: Federation, study: Study, variants: Variants, start: Background, rng: Rng) -> Pooled:
    schema, points = study.plan.columns, len(start.points)
    count = _GAINS_PER_POINT * points // (len(schema.features) * schema.target.outputs)
    count = int(np.clip(count, _FEWEST_PROBES, _MOST_PROBES))
    probes = federation.once("probes", partial(variants.crossed_probes, start, count, rng.spawn(1)[0]))
    share = share_of_rows(study, count, _EVALUATIONS_PER_POINT * points)
    question = Question(probes=probes, output=study.output, seed=f"fit {federation.seed}", share=share)
    return ask_sites(federation, fit_sums, study, question)
