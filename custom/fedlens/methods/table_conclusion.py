"""The stages of a job on tables after training, for a model of any family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fedlens.data import TEST, VALIDATION, Output
from fedlens.data.targets import Binary
from fedlens.evaluation.comparisons import gaps, pooled
from fedlens.explain.game import Background
from fedlens.explain.shapley import Attribution, ShapleySettings
from fedlens.learning import Trained
from fedlens.methods.base import Job, Outcome
from fedlens.methods.revalidation import Refit, cross_validation, leave_sites_out
from fedlens.methods.table_start import Start, T
from fedlens.report.page import Chapter, Page
from fedlens.results.chapters import site_group
from fedlens.results.folder import to_json
from fedlens.results.summary import Decision, JobDetails, Scores, Summary, data_summary
from fedlens.tables.background.sketch import measure_sketch
from fedlens.tables.background.variants import Variants, measure_distributions
from fedlens.tables.checks.scoring import doubt_scores
from fedlens.tables.drift.reference import REFERENCE, measure_reference
from fedlens.tables.evidence.closeness import choose_background
from fedlens.tables.evidence.cohort import describe_cohort
from fedlens.tables.evidence.importance import ROUGH, measure_importance
from fedlens.tables.evidence.outcomes import Scored
from fedlens.tables.evidence.scores import score_model
from fedlens.tables.evidence.site_metrics import keep_table_result
from fedlens.tables.evidence.threshold import threshold_by_rule
from fedlens.tables.models.model import Predictor, Study, TableModel
from fedlens.tables.regression.baselines import no_better, score_baselines
from fedlens.tables.result import TableCard, table_files
from fedlens.tables.trees.counts import count_patterns
from fedlens.tables.trees.interactions import measure_interactions
from fedlens.tables.trees.model import Trees
from fedlens.tables.wording import Wording


@dataclass(frozen=True)
class Presentation:
    """What a job explains, the metrics that its report opens with, and the chapters that it adds."""

    output: Output = "probability"
    headline: Sequence[str] = ()
    chapters: Callable[[Summary, Predictor, Background], Sequence[Chapter]] = lambda *_: ()
    part: int = TEST  # of the hold-out, whose rows are scored
    threshold_rule: str | None = None  # in words, where the job has chosen the threshold itself


def conclude(
    job: Job[T],
    start: Start,
    trained: Trained[Any],
    presentation: Presentation | None = None,
    refit: Refit | None = None,
) -> Outcome:
    """Score and explain a model. `refit` trains it again, for the settings of `report` that need that."""
    presentation = presentation or Presentation()
    federation = job.federation
    settings = job.settings
    agreement = start.agreement
    plan = start.agreement.plan
    counts = start.agreement.counts
    output = presentation.output
    model, schema, target = trained.model, plan.columns, plan.columns.target
    if isinstance(model, Trees) and model.predictor(schema).adds_up(target.margin_output):
        model = count_patterns(federation, agreement=agreement, model=model)
    model, rule = _with_threshold(job, start, model, presentation)
    trained = replace(trained, model=model)
    predictor = model.predictor(schema, job.components.network)
    people = counts.people or (0 if start.public is None else len(start.public))
    study = Study(plan, predictor, output, rows=counts.rows.get("train", 0), people=people, public=start.public)

    scored, scores, details = _score(job, start, study, presentation.part, refit)
    if isinstance(target, Binary):
        details["decision"] = _decision(model, rule, scores)
    wording, headline = Wording(schema), presentation.headline or target.headline
    if verdict := no_better(trained, scores.overall["metrics"], details.get("baselines", {}), headline):
        federation.progress.say(verdict)
    doubts = list(map(wording.glossed, doubt_scores(federation, plan=plan, scores=scores, counts=counts)))
    federation.progress.warn(doubts)

    wanted, rows = settings.background, settings.explain.importance_rows
    sketch = measure_sketch(federation, study=study, count=wanted.frequencies) if settings.sketched else None
    found = {} if federation.accountant else measure_distributions(federation, study=study)
    chosen = choose_background(federation, study, sketch, Variants(plan, found), wanted, audited=settings.audited)
    background = chosen.background
    importance = measure_importance(federation, study=study, background=background, rows=rows)
    ranked = importance.ranked(schema)
    if predictor.counted(output) and len(ranked) > 1:
        details["interactions"] = measure_interactions(
            federation, study=study, background=background, ranked=list(ranked)
        )
    shapley = ShapleySettings(**settings.explain.model_dump(include=set(ShapleySettings.model_fields)))
    files = table_files(
        TableCard(plan=plan, model=model, shapley=shapley, output=output, seed=settings.seed), background
    )
    if not federation.accountant:
        details["cohort"] = describe_cohort(federation, agreement=agreement)
        held_out = counts.rows["validation"] + counts.rows["test"]
        reference = measure_reference(
            federation, study=study, found=found, background=background, importance=importance, held_out=held_out
        )
        files[REFERENCE] = to_json(reference.model_dump())
    if labels := {name: wording.heading(name) for name, entry in wording.entries.items() if entry.label or entry.unit}:
        details["labels"] = labels

    def page(summary: Summary) -> Page:
        from fedlens.tables.report.explanations import plotted_output
        from fedlens.tables.report.whole import TableReport

        values = _examples(job, predictor, background, output)
        examples = plotted_output(schema, output, schema.decode(background.points), values, "synthetic rows")
        extra = presentation.chapters(summary, predictor, background)
        return TableReport(schema, summary, scores.sums, examples, headline, model.in_words, extra, verdict).page()

    data = data_summary(target.task, counts.rows, "row", target.classes)
    data.update({"target": plan.source.target or None, "set_aside": agreement.set_aside})
    data["warnings"] = doubts + start.warnings
    delivery = partial(keep_table_result, plan=plan, model=model, scored=scored, audit=chosen.audit)
    return Outcome(data, scores, trained, ranked, chosen.fidelity, files, page, delivery, details)


def _with_threshold(job: Job[T], start: Start, model: TableModel, presentation: Presentation) -> tuple[TableModel, str]:
    """Return the model with the threshold that the settings ask for, and where that comes from in words."""
    settings, threshold = job.settings.threshold, model.threshold
    if settings.value:
        threshold, rule = settings.value, "It was set for this job."
    elif presentation.threshold_rule:
        rule = presentation.threshold_rule
    elif settings.rule:
        part, rows = (
            (VALIDATION, "validation rows") if presentation.part == TEST else (presentation.part, "these same rows")
        )
        scored = Scored(plan=start.agreement.plan, model=model, part=part)
        threshold = threshold_by_rule(job.federation, scored=scored, settings=settings)
        rule = f"It was chosen on {rows} for {settings.rule}."
    elif threshold == TableModel.model_fields["threshold"].default:
        rule = "No rule was given for it, so a missed case counts as much as a false alert."
    else:
        rule = "It is the threshold that the model came with."
    return model.model_copy(update={"threshold": threshold}), rule


def _decision(model: TableModel, rule: str, scores: Scores) -> Decision:
    decision = Decision(threshold=model.threshold, rule=rule)
    if scores.overall["rows"]:
        decision["confusion"] = scores.sums["confusion"].round().astype(int).tolist()
    return decision


def _score(
    job: Job[T], start: Start, study: Study, part: int, refit: Refit | None
) -> tuple[Scored | None, Scores, JobDetails]:
    federation = job.federation
    report = job.settings.report
    plan = study.plan
    model = study.predictor.model
    folds, baselines = cross_validation(federation, start, refit, report.folds) if refit and report.folds else ([], [])
    scored = Scored(plan=plan, model=model, part=part, folds=tuple(folds))
    at_sites = scored if plan.source.target and (folds or plan.holdout.test or part != TEST) else None
    scores = score_model(federation, study=study, scored=at_sites, groups=start.subgroups, test=start.test)
    details = JobDetails(folds=len(folds)) if folds else JobDetails()
    if scores.overall["metrics"] and start.baselines:
        details["baselines"] = score_baselines(federation, study, scored, start.baselines, baselines, start.test)
    if scores.subgroups:
        details["by_subgroup"] = {
            column: {"groups": one, "gaps": gaps(one)} for column, one in scores.subgroups.items()
        }
    if between := pooled({site: site_group(figures) for site, figures in scores.sites.items()}):
        details["between_sites"] = between
    if refit and report.leave_site_out:
        details["left_out"] = leave_sites_out(federation, start, refit, model.threshold)
    return at_sites, scores, details


def _examples(job: Job[T], predictor: Predictor, background: Background, output: Output) -> Attribution:
    """Explain the background's own rows, for the report's plots."""
    if predictor.counted(output):
        return predictor.explain(background.points, background, output, ROUGH, job.settings.seed)
    own = Background(predictor.inputs(background.points)[:], background.weights)
    explain = job.components.explainer.shapley
    return explain(predictor.function(output), own.points, own, predictor.owners, ROUGH, job.settings.seed)
