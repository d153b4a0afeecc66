"""All metrics with their intervals, for rows that are at hand."""

from dataclasses import dataclass

from fedlens.arrays import Array, Arrays
from fedlens.data import Target, count_people
from fedlens.evaluation.calibration import calibration_terms, first_line, with_calibration
from fedlens.evaluation.intervals import GroupMetrics, group_metrics
from fedlens.evaluation.repeats import design_effects, widened


@dataclass(frozen=True)
class Outcomes:
    """Rows with their margins. `positions` are their places in their table."""

    target: Target
    threshold: float
    margins: Array
    y: Array
    persons: Array
    positions: Array

    def __getitem__(self, rows: Array) -> "Outcomes":
        by_row = self.margins, self.y, self.persons, self.positions
        return Outcomes(self.target, self.threshold, *(values[rows] for values in by_row))

    @property
    def people(self) -> int:
        return count_people(self.persons)

    def sums(self, *, clipped: bool) -> Arrays:
        return self.target.metric_sums(self.margins, self.y, self.threshold, clipped=clipped)

    def calibration_terms(self) -> Array:
        return calibration_terms(self.target.predictions(self.margins), self.y)

    def design_effects(self) -> Array:
        return design_effects(self.target, self.margins, self.y, self.persons, self.threshold)

    def metrics(self, *, clipped: bool = False) -> GroupMetrics:
        group = group_metrics(sums := self.sums(clipped=clipped), self.target.unit)
        if group["rows"] and self.target.classes:
            if line := first_line(sums):
                line = line.stepped(sums["scores"][0], line.terms(self.margins, self.y).sum(axis=0))
            group = with_calibration(group, sums, line, self.calibration_terms().sum(axis=0), blur=0.0)
        return widened(group, self.design_effects()) if self.people < len(self.y) else group
