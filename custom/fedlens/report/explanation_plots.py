"""Plots of Shapley values: importance, beeswarm, decision, waterfall and dependence."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap

from fedlens.arrays import Array
from fedlens.report.drawing import BLUE, GREY, RED, drawing, short
from fedlens.report.page import Plot

_FEATURES, _ROWS, _CATEGORIES = 14, 400, 10
_SHADES = LinearSegmentedColormap.from_list("low to high", [BLUE, "#8c5aa6", RED]).with_extremes(bad=GREY)


@dataclass(frozen=True)
class Explained:
    rows: pd.DataFrame  # in the user's units
    values: Array  # (rows, features)
    base: float
    output: str  # what is explained, in words
    kind: str  # what the rows are, in words
    labels: list[str]  # of the features, without their units
    cell: Callable[[int, object], str]  # a cell of the feature at some position, in words


def importance_plot(importance: Mapping[str, float], measure: str) -> Plot:
    top = dict(list(importance.items())[:20])
    with drawing(8, 0.7 + 0.27 * len(top)) as canvas:
        bars = canvas.axes.barh(range(len(top)), list(top.values()), color=BLUE, height=0.68)
        canvas.axes.bar_label(bars, fmt="%.3g", padding=3)
        canvas.axes.set_yticks(range(len(top)), map(short, top))
        canvas.axes.set(xlabel=measure, ylim=(len(top) - 0.4, -0.6))
        canvas.axes.margins(x=0.09)
    rest = f" The {len(importance) - len(top)} others are in results.json." if len(top) < len(importance) else ""
    return Plot(canvas.svg, f"Global importance.{rest}", wide=True)


def explanation_plots(explained: Explained) -> list[Plot]:
    chosen = np.unique(np.linspace(0, len(explained.rows) - 1, _ROWS).astype(int))
    rows, values = explained.rows.iloc[chosen], explained.values[chosen]
    order = np.argsort(-np.abs(values).mean(axis=0))
    highest = int(explained.values.sum(axis=1).argmax())
    of_all = [_beeswarm(explained, rows, values, order), _decision(explained, values, order)]
    return [*of_all, _waterfall(explained, highest)]


def dependence_plot(explained: Explained, feature: int, partner: int | None = None) -> Plot:
    """Draw a feature's values against its cells, shaded by those of the `partner` if they are numbers."""
    column, values = explained.rows.iloc[:, feature], explained.values[:, feature]
    caption, colours = f"{column.name}.", np.array([BLUE] * len(values))
    if partner is not None and pd.api.types.is_numeric_dtype(other := explained.rows.iloc[:, partner]):
        colours = _SHADES(other.rank(pct=True).to_numpy())
        caption += f" Colour is {other.name}, from blue for low to red for high."
    with drawing(3.9, 2.9) as canvas:
        if pd.api.types.is_numeric_dtype(column) and column.nunique() > 2:
            canvas.axes.scatter(column, values, 16, colours, linewidths=0)
            canvas.axes.set(xlabel=short(str(column.name)), ylabel="Shapley value")
            canvas.axes.axhline(0, color=GREY, linewidth=0.8, zorder=0)
            caption += " Rows that lack it are not drawn." if column.isna().any() else ""
        else:
            labels = pd.Series([explained.cell(feature, cell) for cell in column.astype(object)])
            common = labels.isin(labels.value_counts().index[:_CATEGORIES]).to_numpy()
            order = pd.Series(values[common]).groupby(labels[common].to_numpy()).mean().sort_values().index
            canvas.axes.scatter(
                values[common], order.get_indexer(pd.Index(labels[common])), 16, colours[common], linewidths=0
            )
            canvas.axes.set_yticks(range(len(order)), [short(label, 20) for label in order])
            canvas.axes.set(xlabel="Shapley value", ylim=(-0.6, len(order) - 0.4))
            canvas.axes.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    return Plot(canvas.svg, caption)


def _with_rest(values: Array, names: list[str], order: Array) -> tuple[Array, list[str]]:
    """Return the leading features, and the sum of the others as one more."""
    if len(order) <= _FEATURES + 1:
        return values[..., order], [names[index] for index in order]
    rest = values[..., order[_FEATURES:]].sum(axis=-1, keepdims=True)
    labels = [*(names[index] for index in order[:_FEATURES]), f"{len(order) - _FEATURES} other features"]
    return np.concatenate([values[..., order[:_FEATURES]], rest], axis=-1), labels


def _beeswarm(explained: Explained, rows: pd.DataFrame, values: Array, order: Array) -> Plot:
    order = order[: _FEATURES + 1]
    width = max(np.ptp(values), 1e-12) / 70
    with drawing(8, 0.9 + 0.36 * len(order)) as canvas:
        for place, feature in enumerate(order):
            column = rows.iloc[:, feature]
            shade = column.rank(pct=True) if pd.api.types.is_numeric_dtype(column) else np.full(len(rows), np.nan)
            bins = np.round(values[:, feature] / width)
            stacked = pd.Series(bins).groupby(bins).cumcount().to_numpy()
            offset = (stacked + 1) // 2 * np.where(stacked % 2, 1, -1)
            heights = place + offset * 0.38 / max(np.abs(offset).max(), 4)
            canvas.axes.scatter(values[:, feature], heights, 16, _SHADES(np.asarray(shade)), linewidths=0)
        canvas.axes.axvline(0, color=GREY, linewidth=0.8, zorder=0)
        canvas.axes.set_yticks(range(len(order)), [short(str(name)) for name in rows.columns[order]])
        canvas.axes.set(xlabel=f"effect on {short(explained.output)}", ylim=(len(order) - 0.4, -0.6))
        shades, aspect = ScalarMappable(cmap=_SHADES), 10 + 3 * len(order)
        scale = canvas.axes.figure.colorbar(shades, ax=canvas.axes, ticks=[0, 1], aspect=aspect)
        scale.set_ticklabels(["low", "high"])
        scale.outline.set_visible(False)
    colours = "Colour is the feature's value; grey is a category or a missing cell."
    return Plot(canvas.svg, f"Beeswarm of {len(rows)} {explained.kind}. {colours}", wide=True)


def _decision(explained: Explained, values: Array, order: Array) -> Plot:
    values, names = _with_rest(values[:: len(values) // 100 + 1], list(map(str, explained.rows.columns)), order)
    paths = explained.base + np.hstack([np.zeros((len(values), 1)), values[:, ::-1].cumsum(axis=1)])
    with drawing(8, 0.9 + 0.3 * len(names)) as canvas:
        for path, shade in zip(paths, pd.Series(paths[:, -1]).rank(pct=True), strict=True):
            canvas.axes.plot(path, range(len(path)), color=_SHADES(shade), linewidth=0.9, alpha=0.8)
        canvas.axes.axvline(explained.base, color=GREY, linewidth=0.8, zorder=0)
        canvas.axes.set_yticks(np.arange(len(names)) + 0.5, map(short, names[::-1]))
        canvas.axes.set(xlabel=short(explained.output), ylim=(0, len(names)))
    caption = f"Decision plot of {len(values)} {explained.kind}. Each line climbs from the base value to a prediction."
    return Plot(canvas.svg, caption, wide=True)


def _waterfall(explained: Explained, row: int) -> Plot:
    cells = explained.rows.astype(object).iloc[row]
    labels = [f"{short(explained.labels[at])} = {short(explained.cell(at, cell))}" for at, cell in enumerate(cells)]
    values, names = _with_rest(explained.values[row], labels, np.argsort(-np.abs(explained.values[row])))
    ends = explained.base + values[::-1].cumsum()[::-1]
    with drawing(8, 0.9 + 0.3 * len(names)) as canvas:
        bars = canvas.axes.barh(range(len(names)), values, 0.68, ends - values, color=np.where(values > 0, RED, BLUE))
        canvas.axes.bar_label(bars, [f"{value:+.3g}" for value in values], padding=3)
        canvas.axes.axvline(explained.base, color=GREY, linewidth=0.8, zorder=0)
        canvas.axes.set_yticks(range(len(names)), names)
        canvas.axes.use_sticky_edges = False
        canvas.axes.margins(x=0.14)
        canvas.axes.set(xlabel=short(explained.output), ylim=(len(names) - 0.4, -0.6))
    span = f"from the base value {explained.base:.4g} to {ends[0]:.4g}"
    return Plot(canvas.svg, f"Waterfall for the highest of the {explained.kind}: {span}.", wide=True)
