"""Gradient boosting (Friedman 2001) with Newton's steps, for as long as the validation loss falls."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from fedlens.arrays import Array, Arrays, fingerprint, seeded
from fedlens.config import Section
from fedlens.data import Numeric, Schema
from fedlens.errors import FedlensError, suggestion
from fedlens.explain.forest import Forest, forest_of
from fedlens.federation import Federation, stage
from fedlens.learning import Trained, fedavg
from fedlens.reading import find
from fedlens.tables.columns.agreement import Agreement
from fedlens.tables.regression.baselines import constant_model
from fedlens.tables.trees.bins import Bins, agree_on_bins
from fedlens.tables.trees.growth import History, Splits
from fedlens.tables.trees.histograms import begin_boosting, boosting_loss, gradient_sums
from fedlens.tables.trees.model import Trees

if TYPE_CHECKING:
    from fedlens.tables.trees.grower import Design

_MOST_ROUNDS, _UNVALIDATED_ROUNDS = 1000, 100
_VALIDATED_EVERY, _LEAST_PATIENCE = 5, 60  # rounds
_LONGEST_STEP = 4.0  # in log-odds, before the learning rate: a rare outcome's first curvatures are near zero
_CLIP = 2.0  # typical errors: hiding a larger one would take a blur that drowns its node
_MOST_BINS_IN_A_LEVEL = 1 << 25


class TreeSettings(Section):
    depth: int | None = Field(None, ge=1, le=10, description="The most levels of a tree: 7, or 8 for a numeric target.")
    leaf: int = Field(20, ge=1, description="The fewest people in a leaf; never under twice the smallest group.")
    penalty: float = Field(3.0, gt=0, description="Shrinks a leaf's value, as if it had so much more curvature.")
    columns: float = Field(
        0.7, gt=0, le=1, description="The share of the features that each level of a tree may split."
    )
    monotone: dict[str, Literal["increasing", "decreasing"]] = Field(
        {}, description="By numeric column, the only way in which the prediction may move as it grows."
    )


@dataclass(frozen=True)
class Schedule:
    rounds: int | None = None  # by default, as many as help
    patience: int | Literal["auto"] | None = "auto"
    rate: float = 0.1

    def gives_up(self, number: int, best_round: int) -> bool:
        """A fit that has improved for long improves slowly, and its gains take longer to show through the blur."""
        patience = max(_LEAST_PATIENCE, best_round // 2) if self.patience == "auto" else self.patience
        return patience is not None and number - best_round > patience


@dataclass
class _State:
    """The loop's whole state, which is also its checkpoint."""

    forest: Arrays
    history: History
    expected: Array
    scatter: float = 1.0
    best_round: int = 0
    best_loss: float = float("inf")
    figures: fedavg.History = field(default_factory=list)


def directions(schema: Schema, settings: TreeSettings) -> Array:
    """Return 1, -1 or 0 for each feature, by the setting `monotone`."""
    found = np.zeros(len(schema.features), np.int64)
    for column, direction in settings.monotone.items():
        if not (name := find(column, schema.names)):
            raise FedlensError(
                f"trees.monotone names '{column}', which is no feature.{suggestion(column, schema.names)}"
            )
        if schema.target.outputs > 1:
            raise FedlensError("trees.monotone needs a binary or numeric target, since several classes have no order.")
        if not isinstance(feature := schema.features[schema.names.index(name)], Numeric):
            raise FedlensError(f"trees.monotone names '{name}', whose categories have no order. Code it as a number.")
        if feature.piles:
            raise FedlensError(
                f"trees.monotone names '{name}', in which {feature.piles[0]:g} seems to be a code. Declare it with "
                f"data.missing.{name}={feature.piles[0]:g}."
            )
        found[schema.names.index(name)] = 1 if direction == "increasing" else -1
    return found


def _design(federation: Federation, agreement: Agreement, bins: Bins, settings: TreeSettings, rate: float) -> "Design":
    from fedlens.tables.trees.grower import Design
    from fedlens.tables.trees.kernels import Columns, Rules

    schema, each = agreement.plan.columns, agreement.counts.rows_each
    leaf = max(settings.leaf, 2 * federation.min_group) * each
    classes = bool(schema.target.classes)
    depth = settings.depth or (7 if classes else 8)  # a value tells more of each row than a class does
    widest = schema.target.outputs * min(2 ** (depth - 1), agreement.counts.rows["train"] / leaf)
    if widest * bins.starts[-1] > _MOST_BINS_IN_A_LEVEL:
        raise FedlensError(
            f"A level of these trees would have {widest * bins.starts[-1]:,.0f} bins, and the limit is "
            f"{_MOST_BINS_IN_A_LEVEL:,}. Lower trees.depth, or merge classes."
        )
    usual = [
        bins.of_cells(at, np.array(feature.centre)) if isinstance(feature, Numeric) else -1
        for at, feature in enumerate(schema.features)
    ]
    return Design(
        bins,
        Columns(bins.starts, np.array(usual, np.int64), directions(schema, settings)),
        Rules(float(leaf), settings.penalty * each, scatter=1.0),
        depth=depth,
        rate=rate,
        column_share=settings.columns,
        least=np.array([2 * federation.min_group * each, each if classes else 0.0]),
        longest_step=_LONGEST_STEP if classes else np.inf,
    )


@stage("training", [agree_on_bins, begin_boosting, gradient_sums, boosting_loss], title="Boosting trees")
def boost(
    federation: Federation, *, agreement: Agreement, settings: TreeSettings, schedule: Schedule, start: Trees | None
) -> Trained[Trees]:
    """Add trees to those of `start`, or to a constant."""
    from fedlens.tables.trees.grower import Grower

    plan, counts, target = agreement.plan, agreement.counts, agreement.plan.columns.target
    bins, rows = agree_on_bins(federation, agreement=agreement)
    design = _design(federation, agreement, bins, settings, schedule.rate)
    validated = counts.rows["validation"] > 0
    constant = constant_model(plan.columns, counts).weights["intercepts"]
    first = start.forest if start else forest_of(constant.astype(np.float32), [])
    if saved := federation.restore():
        last = saved["history"]["last"]
        state = _State(**saved | {"history": History(**saved["history"] | {"last": last and Splits(**last)})})
    else:
        curvature = target.derivatives(constant[None], np.zeros(1))[1][0]
        expected = (rows[:, None] + 0.1) * np.column_stack([np.ones(target.outputs), curvature])[:, None]
        federation.checkpoint(state := _State(first._asdict(), History(0, fingerprint(plan, bins, start)), expected))
    federation.tell(
        begin_boosting(plan=plan, bins=bins, model=Trees(weights=state.forest), rounds=state.history.rounds)
    )
    rounds = schedule.rounds or (_MOST_ROUNDS if validated else _UNVALIDATED_ROUNDS)
    if plan.holdout.validation and not validated:
        federation.progress.note(f"No site has enough validation rows, so all {rounds} rounds are kept.")
    for number in range(state.history.rounds + 1, rounds + 1):
        if validated and state.best_round and schedule.gives_up(number, state.best_round):
            break
        federation.begin_round(number)
        rules = design.rules._replace(scatter=state.scatter * counts.rows_each)
        design = replace(design, rules=rules, clip=None if target.classes else _CLIP * state.scatter**0.5)
        rng = seeded("trees", federation.seed, number)
        splits, trees = Grower(federation, design, state.history, state.expected, rng).grow()
        state.forest = Forest(**state.forest).joined(trees)._asdict()
        state.history = History(number, fingerprint(state.history.digest, splits), splits)
        figures = {}
        if due := number % _VALIDATED_EVERY == 0 or number == rounds:
            if validated:
                figures = fedavg.validation_means(federation.sum(boosting_loss(history=state.history), training=True))
            if (loss := figures.get("validation_loss", state.best_loss)) <= state.best_loss:
                state.best_round, state.best_loss = number, loss
            state.scatter = 1.0 if target.classes else min(state.best_loss, 1.0)
        state.figures.append({"round": number, "sites": len(federation.sites), **figures})
        federation.checkpoint(state)
        if due:
            federation.progress.round(number, rounds, figures)
    kept = Forest(**state.forest).first(len(first.outputs) + state.best_round * target.outputs)
    return Trained(Trees(weights=kept._asdict()), state.best_round, state.figures)
