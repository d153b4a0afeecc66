"""Further columns of users or items as the towers' inputs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedlens.arrays import Array
from fedlens.data import Categorical, Numeric
from fedlens.reading import Table
from fedlens.recommender.folder import DROPPED

_MOST_CATEGORIES = 100
_FEW = 5  # items: a rarer category says no more than the item's own embedding


def encode_further(features: Sequence[Numeric | Categorical], table: Table) -> list[Array]:
    """Return a block of inputs for each. A column that the table lacks gives zeros."""
    blocks = []
    for feature in features:
        if feature.name not in table:
            blocks.append(np.zeros((len(table), feature.width)))
        elif isinstance(feature, Numeric):
            blocks.append(feature.encode(table, lenient=False))
        else:
            blocks.append(1.0 * (feature.places(table, 0)[:, None] == np.arange(feature.width)))
    return blocks


def item_features(table: Table) -> tuple[list[Numeric | Categorical], dict[str, str]]:
    """Return the features of a catalogue's further columns, and the reason to set each other one aside.

    The catalogue is public and at hand, so there is nothing for the sites to agree on.
    """
    features, set_aside = list[Numeric | Categorical](), {}
    for name in table.names:
        parsed = table.parse(name)
        labels = table.labels(name)
        declared = table.declared(name).kind
        known = parsed.values[np.isfinite(parsed.values)]
        counts = pd.Series(labels.codes[labels.codes >= 0]).value_counts()
        common = counts[counts >= _FEW][:_MOST_CATEGORIES]
        numbered = len(known) > _FEW and (known % 1 == 0).all() and len(np.unique(known)) == len(known)
        if "drop" in table.declared(name).roles:
            set_aside[name] = DROPPED
        elif len(labels.names) < 2:
            set_aside[name] = "is the same for all items"
        elif declared == "numeric" or not (declared or parsed.text.any() or numbered):
            low, high = np.quantile(known, [0.01, 0.99]) if len(np.unique(known)) > 2 else (known.min(), known.max())
            scale = float(np.clip(known, low, high).std()) or 1.0
            features.append(Numeric(name=name, low=low, high=high, centre=float(np.median(known)), scale=2 * scale))
        elif len(common) and (declared or 2 * common.sum() >= counts.sum()):
            features.append(
                Categorical(name=name, categories=tuple(sorted(labels.names[code] for code in common.index)))
            )
        else:
            set_aside[name] = "names items, or has too many different values"
    return features, set_aside
