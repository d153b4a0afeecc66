"""Rows that stand out in a round of SGD: how far they move a network's linear layers, which sets the blur.

A row adds an outer product to a layer's gradient: its slope at the layer's outputs times its inputs. One row stands
out where it alone has an input, as with a rare category, or where the others hardly have a slope, as with a rare
outcome. Its part is then blurred in every weight by the whole length of its slope.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import Tensor, nn

from fedlens.arrays import Array
from fedlens.learning.updates import Effort
from fedlens.privacy.cells import FEW, dominance

_USUAL_INPUT = 2.5  # times the typical one; beyond that, a row's input raises the blur of its column
_LONGEST_ROW = 5.0  # an outlier's gradient in a layer is cut to this, or its blur would wreck the weights


@dataclass
class _Layer:
    inputs: int
    takes_rows: bool  # and not another layer's outputs
    by_input: list[Array] = field(default_factory=list)  # for each step, the largest row's part in each column
    squares: list[Array] = field(default_factory=list)  # for each step, each row's squared part in the whole layer

    def restrained(self, inputs: Tensor, slopes: Tensor) -> Tensor:
        """Note each row's part, and return the slopes of a batch's mean loss with those of a few outliers cut."""
        sizes, lengths = inputs.abs(), slopes.norm(dim=1)
        parts = lengths * sizes.norm(dim=1)
        longest = parts.topk(min(FEW, len(parts))).values[-1].clamp_min(_LONGEST_ROW / len(parts))
        kept = longest / parts.clamp_min(longest)
        typical = 1.0 if self.takes_rows else (sizes.square().sum() / sizes.count_nonzero().clamp_min(1)).sqrt().item()
        by_input = (kept * lengths)[:, None] * (sizes / _USUAL_INPUT).clamp_min(typical)
        self.by_input.append(by_input.amax(dim=0).double().cpu().numpy())
        self.squares.append((kept * parts).double().square().cpu().numpy())
        return slopes.mul(kept[:, None])

    def largest_parts(self) -> Array:
        """Any column of a layer that takes the rows may be one person's. A later layer's are if few rows dominate."""
        squares = np.concatenate(self.squares)
        return np.asarray(np.max(self.by_input, axis=0) * (self.takes_rows or dominance(squares.max(), squares.sum())))


@dataclass
class Watch:
    layers: dict[str, _Layer] = field(default_factory=dict)  # by the name of their weights

    def input_layers(self, inputs: int) -> list[str]:
        return [name for name, layer in self.layers.items() if layer.takes_rows and layer.inputs == inputs]

    def stepped(self, rate: float) -> None:
        """Turn the latest gradient's parts into those of a step at this `rate`."""
        for layer in self.layers.values():
            if layer.squares:
                layer.by_input[-1], layer.squares[-1] = rate * layer.by_input[-1], rate**2 * layer.squares[-1]

    def effort(self, steps: list[Tensor], people: int) -> Effort:
        """Describe a round of these batches, which held so many `people`. One may have come in several."""
        draws = sum(map(len, steps)) / people
        parts = {name: draws * layer.largest_parts() for name, layer in self.layers.items() if layer.squares}
        return Effort(len(steps), people, parts)


@contextmanager
def watching(network: nn.Module, *, measure: bool) -> Iterator[Watch]:
    """Note the linear layers that training runs through and, if asked to `measure`, each row's part in them."""
    watch = Watch()

    def passed(name: str, _layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad and output.ndim == 2:
            layer = watch.layers.setdefault(name, _Layer(given[0].shape[1], takes_rows=not given[0].requires_grad))
            if measure:
                output.register_hook(partial(layer.restrained, given[0].detach()))

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if isinstance(module, nn.Linear):
                hooks.callback(module.register_forward_hook(partial(passed, f"{name}.weight".lstrip("."))).remove)
        yield watch
