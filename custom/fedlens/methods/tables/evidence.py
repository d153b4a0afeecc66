"""What follows training in every job on tables: scores, the background and its audit, importance and the report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedlens.arrays import Array, Arrays
from fedlens.background.audit import PROBES, Audit, run_audit
from fedlens.background.importance import ROUGH, importance_sums
from fedlens.background.tables import Builder
from fedlens.data.subgroups import Subgroups, agree_on_subgroups
from fedlens.data.units import unit_warnings
from fedlens.data.warnings import Examination, examine
from fedlens.explain.game import Background
from fedlens.explain.shapley import Attribution, ShapleySettings
from fedlens.federation.federation import Federation
from fedlens.learning.fedavg import Training
from fedlens.learning.figures import described
from fedlens.learning.metrics import rows_in
from fedlens.learning.model import Model, Output
from fedlens.learning.networks import build_network, load_weights
from fedlens.learning.own_figures import site_figures
from fedlens.learning.private_scoring import score_privately
from fedlens.learning.scoring import score
from fedlens.learning.table_training import local_training
from fedlens.methods.base import Files, Outcome, Parts
from fedlens.methods.tables.delivery import keep_table_result
from fedlens.methods.tables.result import ModelCard, evaluate, table_files
from fedlens.methods.tables.settings import TableSettings
from fedlens.methods.tables.start import Start
from fedlens.methods.tables.training import SCORING_SHARE
from fedlens.report.page import Chapter, Page

_IMPORTANCE_EVALUATIONS = 3_000_000


@dataclass(frozen=True)
class Findings:
    """What is learnt about the data before training, so that a fault in it stops the job early."""

    warnings: list[str]
    means: dict[str, float]
    subgroups: Subgroups | None


def inspect(federation: Federation, settings: TableSettings, start: Start) -> Findings:
    found = Examination([], {}) if start.spending else examine(federation, start.plan)
    federation.progress.warn(warnings := [*start.agreement.warnings, *found.warnings])
    column = settings.report.subgroup
    return Findings(warnings, found.means, agree_on_subgroups(federation, start.plan, column) if column else None)


def _drowned(scores: dict[str, Any]) -> list[str]:
    spans = [span for name, span in scores["intervals"].items() if name in ("accuracy", "r2")]
    if scores["noised_metrics"] and any(high - low > 0.4 for low, high in spans):
        return [
            "There are too few test rows for the privacy noise, so the metrics say little. Each site has exact ones "
            "for its own test rows, in its copy of the report."
        ]
    return []


class Evidence:
    def __init__(
        self,
        federation: Federation,
        settings: TableSettings,
        parts: Parts,
        start: Start,
        training: Training,
        output: Output = "probability",
    ) -> None:
        self._federation, self._settings, self._parts, self._start = federation, settings, parts, start
        self._training, self._output = training, output
        network = load_weights(build_network(start.architecture, parts.network), training.best)
        self.model = Model(start.plan.columns, network)
        self._shared: dict[str, Any] = {
            "plan": start.plan,
            "architecture": start.architecture,
            "weights": training.best,
        }
        self._local = local_training(settings.training, start.plan, start.agreement.rows.get("train", 0))

    def gather(
        self,
        findings: Findings,
        leading: Sequence[str] = (),
        chapters: Callable[[dict[str, Any], Background], Sequence[Chapter]] = lambda _summary, _background: (),
    ) -> Outcome:
        """The report opens with the `leading` metrics, and has the method's own `chapters`."""
        settings, start, progress = self._settings, self._start, self._federation.progress
        schema, target = self.model.schema, self.model.schema.target
        progress.stage("Scoring")
        sums, scores = self._score(findings.subgroups)
        progress.stage("Building the background")
        background, audit, fidelity = self._background()
        progress.stage("Explaining")
        shapley = ShapleySettings(**settings.explain.model_dump(include=set(ShapleySettings.model_fields)))
        examples = self._parts.explainer.shapley(
            self.model.function(self._output), background.points, background, schema.owners, ROUGH, settings.seed
        )
        importance = self._importance(background, examples)
        progress.warn(warnings := [*unit_warnings(self._federation, start.plan, findings.means), *_drowned(scores)])
        summary = {
            "task": target.task,
            "target": target.name,
            "classes": target.classes,
            "rows": start.agreement.rows | {"scored": rows_in(sums) if sums else 0},
            "set_aside": start.agreement.set_aside,
            "warnings": findings.warnings + warnings,
            **scores,
            "best_round": self._training.best_round,
            "history": self._training.history,
            "importance": {schema.names[index]: float(importance[index]) for index in np.argsort(-importance)},
            "fidelity": fidelity,
            "privacy": {"budget": start.spending.shares} if start.spending else {},
        }

        def page(summary: dict[str, Any]) -> Page:
            from fedlens.methods.tables.report import TableReport, explained

            drawn = explained(target, self._output, schema.decode(background.points), examples, "synthetic rows")
            first = leading or (("r2", "rmse") if target.numeric else ("accuracy", "auroc"))
            extra = chapters(summary, background)
            return TableReport(schema, sums, drawn, first, start.architecture.in_words, extra).page(summary)

        def delivery(files: Files) -> Any:
            return keep_table_result(
                **self._shared,
                local=self._local,
                audit=audit.question if audit else None,
                pooled=audit.pooled if audit else None,
                files=files,
            )

        card = ModelCard(
            plan=start.plan, architecture=start.architecture, shapley=shapley, output=self._output, seed=settings.seed
        )
        return Outcome(summary, table_files(card, self._training.best, background), page, delivery)

    def _score(self, groups: Subgroups | None) -> tuple[Arrays, dict[str, Any]]:
        start, target, noise = self._start, self.model.schema.target, 0.0
        by_group: list[Arrays] = [{}]
        if start.test:
            codes = groups.codes(start.test) if groups else np.zeros(0)
            chosen = [None, *(codes == number for number in range(len(groups.names if groups else ())))]
            by_group = [evaluate(self.model, start.test, rows).sums for rows in chosen]
        elif start.spending and start.plan.holdout.test:
            multiplier = start.spending.take("metrics", SCORING_SHARE)
            by_group[0], noise = score_privately(self._federation, **self._shared, noise=multiplier)
        elif start.plan.holdout.test:
            by_group = score(self._federation, **self._shared, groups=groups)

        overall = described(target, by_group[0], noise)
        scored_at_sites = start.plan.holdout.test and not start.spending
        return by_group[0], {
            "metrics": overall["metrics"],
            "intervals": overall["intervals"],
            "noised_metrics": bool(noise),
            "subgroup": groups and groups.column,
            "subgroups": self._subgroups(groups, by_group) if groups else {},
            "sites": self._federation.figures(site_figures(**self._shared, local=self._local))
            if scored_at_sites
            else {},
        }

    def _subgroups(self, groups: Subgroups, by_group: list[Arrays]) -> dict[str, Any]:
        """Everyone less the groups shown must not be a few people, so the smallest group may be withheld too."""
        least, target = self._federation.min_group, self.model.schema.target
        shown = {name: sums for name, sums in zip(groups.names, by_group[1:], strict=False) if rows_in(sums) >= least}
        if shown and 0 < rows_in(by_group[0]) - sum(map(rows_in, shown.values())) < least:
            del shown[min(shown, key=lambda name: rows_in(shown[name]))]
        return {name: described(target, shown.get(name, {})) for name in groups.names}

    def _background(self) -> tuple[Background, Audit | None, dict[str, Any]]:
        """Build it, audit it, and double it for as long as it is too far off and may grow."""
        federation, settings, start = self._federation, self._settings.background, self._start
        spending, people, audit_share = start.spending, start.agreement.people, self._settings.privacy.audit
        noise = spending.take("background", spending.left - audit_share) if spending and people else None
        builder = Builder(
            federation, start.plan, self.model, settings, people, self._settings.seed, noise, start.public
        )
        size, largest = min(settings.size, builder.largest), min(settings.max_size, builder.largest)
        background, audit, tried = builder.build(size), None, []
        if settings.audit and people and (audit_share or not spending):
            noise = spending.take("audit", audit_share) if spending else None
            rows = start.agreement.rows["train"]
            audit = run_audit(
                federation,
                **self._shared,
                model=self.model,
                output=self._output,
                probes=builder.probes(PROBES),
                rows=rows,
                noise=noise,
            )
        error, candidate = None, background
        while audit and (found := audit.error(candidate)) is not None:
            tried.append({"size": len(candidate.points), "relative_error": found})
            federation.progress.say(
                f"With {len(candidate.points)} points, the audit finds a relative error of {found:.3f}."
            )
            if error is None or found < error:
                background, error = candidate, found
            if found <= settings.tolerance or size >= largest or settings.method == "fcm" or spending:
                break
            size = min(2 * size, largest)
            candidate = builder.build(size)
        if builder.largest <= size and (size < settings.size or (error or 0) > settings.tolerance):
            federation.progress.note(
                f"The background has {len(background.points)} points; the number of rows allows no more."
            )
        facts = {"probes": PROBES, "audit_noise": audit.noise, "tried": tried} if audit else {}
        return background, audit, {"relative_error": error, "background_size": len(background.points), **facts}

    def _importance(self, background: Background, examples: Attribution) -> Array:
        if self._start.spending:
            return np.asarray(background.weights @ np.abs(examples.values).mean(axis=2))
        # A row of a wide table takes at least four walks through its features for each background point.
        affordable = max(_IMPORTANCE_EVALUATIONS // (4 * len(background.points) * len(self.model.schema.features)), 100)
        wanted = self._settings.explain.importance_rows or min(affordable, 600)
        fraction = wanted / self._start.agreement.rows["train"]
        call = importance_sums(
            **self._shared, points=background.points, shares=background.weights, output=self._output, fraction=fraction
        )
        totals = self._federation.sum(call)
        return np.asarray(totals["total"] / totals["rows"] * self.model.schema.target.unit)
