"""Sums of products of two inputs, without the cells that hold only a few people, as that of two rare categories may.

The blur is drawn in another basis, in which such a cell would be read almost exactly. So it is withheld: it gets the
value that the two inputs' own sums imply. The gradient stays exact, and with it the coefficients.
"""

from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array
from fedlens.data import row_blocks
from fedlens.data.holdout import rows_per_person
from fedlens.data.site_rows import Part

_SAMPLE = 1024  # rows, whose median is an input's usual value


@dataclass(frozen=True)
class RarePairs:
    """Inputs count from the intercept. Products must be summed over the inputs less their `usual` values."""

    usual: Array
    withheld: Array  # (inputs, inputs)
    by_chance: Array  # where so few would have both even if the inputs were unrelated

    @classmethod
    def among(cls, rows: Part, inputs: Array, owners: Array, min_group: int) -> "RarePairs":
        usual = np.quantile(rows.x[:: len(rows) // _SAMPLE + 1][:, inputs], 0.5, axis=0, method="lower")
        both = np.zeros((len(inputs),) * 2)
        for block in row_blocks(rows.x):
            differs = (rows.x[block][:, inputs] != usual).astype(np.float32)
            both += differs.T @ differs
        least, alone = min_group * rows_per_person(rows.persons), np.diag(both)
        withheld = (both < least) & (owners[inputs, None] != owners[inputs])
        by_chance = np.outer(alone, alone) / len(rows) < 3 * least
        return cls(np.insert(usual, 0, 0), np.pad(withheld, (1, 0)), np.pad(by_chance, (1, 0)))

    def released(self, products: Array, basis: Array | None) -> Array:
        """Return the upper triangle of `products`, without the rare pairs and in the `basis`."""
        size = len(self.usual)
        blocks = products.reshape(len(products) // size, size, -1, size).transpose(0, 2, 1, 3)
        totals = np.where(blocks[..., :1, :1] == 0, 1, blocks[..., :1, :1])
        implied = blocks[..., :, :1] * blocks[..., :1, :] / totals
        shift = np.eye(size)
        shift[0] += self.usual
        change = shift if basis is None else shift @ basis
        blocks = change.T @ np.where(self.withheld, implied * self.by_chance, blocks) @ change
        return np.asarray(blocks.transpose(0, 2, 1, 3).reshape(products.shape)[np.triu_indices(len(products))])
