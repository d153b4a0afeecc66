"""Shapley values of trees, against enumeration and shap."""

import math
from itertools import combinations

import numpy as np
import pytest

from fedlens.explain.forest import MISSING, Node, forest_of
from fedlens.explain.patterns import Paths, Patterns, TreeGame, pattern_counts


def random_trees(rng, features, depth, count=6, outputs=2):
    """Feature 0 has categories. Thresholds are whole, as the cells are, so that many cells equal one."""
    trees = []
    for number in range(count):
        nodes = []

        def grow(level, nodes=nodes):
            if level >= depth or rng.random() < 0.08 * level * (depth < 9):
                nodes.append(Node(value=rng.normal()))
            else:
                children = grow(level + 1), grow(level + 1 if depth < 9 else depth - rng.integers(2))
                feature = int(rng.integers(features)) if depth < 9 else level % features
                members = None if feature else list(rng.random(4) < 0.5)
                split = {"threshold": rng.integers(1, 5), "members": members, "missing_left": rng.random() < 0.5}
                nodes.append(Node(feature=feature, children=children, **split))
            return len(nodes) - 1

        trees.append((number % outputs, nodes, grow(0)))
    return trees


def random_cells(rng, rows, features):
    return np.where(rng.random((rows, features)) < 0.15, MISSING, rng.integers(5, size=(rows, features)))


def walked(trees, cells):
    """The margins by the definition of a node."""
    margins = np.zeros((len(cells), 2))
    for output, nodes, root in trees:
        for row, own in enumerate(cells):
            node = nodes[root]
            while node.feature >= 0:
                cell = own[node.feature]
                left = cell < node.threshold if node.members is None else 0 <= cell < 4 and node.members[int(cell)]
                node = nodes[node.children[not (node.missing_left if cell == MISSING else left)]]
            margins[row, output] += node.value
    return margins


def worths(forest, row, background, weights):
    masks = (np.arange(2 ** len(row))[:, None] >> np.arange(len(row)) & 1).astype(bool)
    hybrids = np.where(masks[:, None], row, background)
    return weights @ forest.margins(hybrids.reshape(-1, len(row))).reshape(len(masks), len(background), -1)


def enumerated(worth, count, players):
    """The Shapley value of one player, or the interaction index of two."""
    total, others = 0, [1 << at for at in range(count) if at not in players]
    for size in range(len(others) + 1):
        without = np.array([sum(some) for some in combinations(others, size)])
        for joined in range(len(players) + 1):
            for added in combinations(players, joined):
                gain = worth[without + sum(1 << at for at in added)].sum(axis=0) * (-1) ** (len(players) - joined)
                total = total + gain / ((len(others) + 1) * math.comb(len(others), size))
    return total


@pytest.mark.parametrize(("features", "depth"), [(1, 3), (3, 7), (6, 6), (13, 15)])
def test_values_and_interactions_equal_enumeration(features, depth):
    rng = np.random.default_rng(features)
    trees = random_trees(rng, features, depth)
    forest, background, rows = forest_of(np.zeros(2), trees), *(random_cells(rng, n, features) for n in (12, 2500))
    np.testing.assert_allclose(forest.margins(rows[:200]), walked(trees, rows[:200]), atol=1e-12)
    weights, paths = rng.dirichlet(np.ones(12)), Paths.of(forest)
    assert paths.size.max() == min(features, depth)
    game = TreeGame(forest, paths, Patterns.of(forest, paths, background, weights))
    values, pairs = game.values(rows), game.interactions(rows[-3:], np.arange(features))
    np.testing.assert_allclose(values.sum(axis=1) + game.background.base(forest), forest.margins(rows), atol=1e-9)
    for row in range(-3, 0):
        worth = worths(forest, rows[row], background, weights)
        np.testing.assert_allclose(
            values[row], [enumerated(worth, features, [at]) for at in range(features)], atol=1e-9
        )
        for pair in list(combinations(range(features), 2))[:8]:
            np.testing.assert_allclose(pairs[row][pair], enumerated(worth, features, pair), atol=1e-9)


def test_counts_of_two_sites_add_up_to_the_patterns_of_their_pooled_rows():
    rng = np.random.default_rng(0)
    forest, rows = forest_of(np.zeros(2), random_trees(rng, 5, 5)), random_cells(rng, 3000, 5)
    paths = Paths.of(forest)
    starts = np.append(0, np.cumsum((forest.feature < 0) << paths.size))
    counts = sum(pattern_counts(forest, paths, site, starts) for site in (rows[:700], rows[700:]))
    pooled = Patterns.of(forest, paths, rows, np.ones(len(rows)))
    np.testing.assert_allclose(counts[starts[pooled.nodes] + pooled.patterns], pooled.shares * len(rows))
    assert np.count_nonzero(counts) == len(pooled.patterns)


def test_a_forest_that_was_joined_and_cut_is_the_one_built_whole():
    rng = np.random.default_rng(1)
    trees = random_trees(rng, 3, 4)
    joined = forest_of(np.ones(2), trees[:2]).joined(forest_of(np.zeros(0), trees[2:])).first(5)
    for found, expected in zip(joined, forest_of(np.ones(2), trees[:5]), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
