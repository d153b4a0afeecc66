"""The item-to-item term, EASE (Steck 2019): a closed form from the summed counts of items that were liked together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fedlens import hardware
from fedlens.arrays import Array, Arrays, slices, symmetric
from fedlens.data import TEST, VALIDATION
from fedlens.evaluation.calibration import first_line
from fedlens.evaluation.held_out import EACH_ROUND, gather_scores
from fedlens.evaluation.intervals import GroupMetrics
from fedlens.federation import COUNTS, Blurred, Federation, Site, Sum, stage, step
from fedlens.recommender.ranking import (
    RANKING_CELLS,
    ranking_answer,
    ranking_group,
    ranking_sums,
    summed_ranking,
    term_matrix,
)
from fedlens.recommender.site_users import UserPlan, site_audience
from fedlens.recommender.training import TERM, TowerModel, tower_scores

MOST_ITEMS = 3000  # the most liked, which have the term: 36 MB of counts from a site
_KEPT = 600  # of an item's neighbours
_PENALTIES = np.array([2.5, 5, 10, 40, 200])  # times the root of the number of items, as the blur's own patterns are
_BLENDS = [0.0, 1.0, 2.0, 4.0]
_UNVALIDATED = 1  # the position in both that is taken without validation users
_FULL_WEIGHT = 2.0  # times the root of the number of items: the longest history that counts in full


@step(
    "for each pair of the most liked items, a count of the users who liked both",
    {"together": Blurred("pairs")},
    COUNTS,
)
def liked_together(site: Site, *, plan: UserPlan, items: Array, before: int) -> Sum:
    """The counts are of the parts `before` one.

    A history of n items is a pattern of strength n among them, and the blur's own patterns reach twice the root of the
    number of items. So a longer history counts for less, or it would stand out from the blur.
    """
    liked = site_audience(site, plan).history(before)[:, items]
    lengths = liked.sum(axis=1)
    weights = np.minimum(_FULL_WEIGHT * np.sqrt(len(items)) / np.maximum(lengths, 1), 1).astype(np.float32)
    together = np.zeros((len(items), len(items)), np.float32)
    for some in slices(len(weights), 2048):
        block = liked[some].toarray()
        together += block.T * weights[some] @ block
    return Sum({"together": together[np.triu_indices(len(items))]}, int(np.count_nonzero(lengths)))


@step(
    "sums of NDCG over users, for a few mixes of the towers and the item-to-item term",
    {"ndcg": Blurred("mixes", by=0.3), "users": Blurred()},
)
def blend_rankings(site: Site, *, model: TowerModel, towers: float, terms: list[Arrays], blends: list[float]) -> Sum:
    """A mix is `towers` times the cosine, plus one of the `blends` times one of the `terms`."""
    recommender, audience = model.at(site)
    matrices = [term_matrix(term, len(recommender.items)) for term in terms]
    histories = audience.history(VALIDATION)

    def ndcg(blend: float, matrix: Any) -> float:
        def scores(users: Array) -> Tensor:
            term = hardware.tensor((histories[users] @ matrix).toarray())
            return blend * term + towers * recommender.cosines(audience.x[users], histories[users])

        return float(ranking_sums(scores, audience, VALIDATION)[0, 1])

    users = len(audience.active(VALIDATION))
    return Sum({"ndcg": [ndcg(blend, matrix) for matrix in matrices for blend in blends], "users": users}, users)


@step("sums of NDCG and recall over users, when items are ranked by the item-to-item term alone", RANKING_CELLS)
def term_scores(site: Site, *, plan: UserPlan, term: Arrays) -> Sum:
    audience = site_audience(site, plan)
    histories = audience.history(TEST)
    matrix = term_matrix(term, histories.shape[1])
    return ranking_answer(
        ranking_sums(lambda users: hardware.tensor((histories[users] @ matrix).toarray()), audience, TEST)
    )


def ease(together: Array, items: Array, penalties: Sequence[float]) -> list[Arrays]:
    """For each penalty, return each item's strongest neighbours with what liking it adds to their scores.

    Negative eigenvalues of the counts can only come from the blur, and are dropped.
    """
    (values, vectors), terms = np.linalg.eigh(together), []
    for penalty in penalties:
        inverse = vectors / (values.clip(0) + np.float32(penalty)) @ vectors.T
        weights = -inverse / inverse.diagonal()
        np.fill_diagonal(weights, 0)
        kept = np.argpartition(-np.abs(weights), min(_KEPT, len(items)) - 1, axis=1)[:, :_KEPT]
        gains = np.take_along_axis(weights, kept, axis=1)
        terms.append({"liked": items, "near": items[kept].astype(np.int32), "gain": gains})
    return terms


def _summed(federation: Federation, plan: UserPlan, items: Array, before: int) -> Array:
    sums = federation.sum(liked_together(plan=plan, items=items, before=before))
    return symmetric(sums["together"].astype(np.float32))


def _with_term(model: TowerModel, term: Arrays, blend: float) -> TowerModel:
    term = term | {"gain": term["gain"] * np.float32(blend), "blend": np.array([blend], np.float32)}
    return model.with_weights(model.weights | {f"{TERM}{name}": value for name, value in term.items()})


def _recalibrated(federation: Federation, model: TowerModel) -> Array:
    """Return the towers' line from a score to a logit, fitted anew now that the term has widened the scores."""
    (pairs,) = gather_scores(
        federation, lambda edges: tower_scores(model=model, part=VALIDATION, edges=edges), EACH_ROUND
    )
    if not (line := first_line(pairs.sums)) or line.slope <= 0:
        return model.weights["line"]
    return np.asarray(model.weights["line"] * line.slope + [0, line.shift * model.towers.temperature], np.float32)


@stage("neighbours", [liked_together, blend_rankings, tower_scores, term_scores], title="Fitting the item-to-item term")
def add_neighbours(
    federation: Federation, *, model: TowerModel, popularity: Array
) -> tuple[TowerModel, GroupMetrics | None]:
    """Return the model with the term, and the test metrics of the term alone.

    Validation items choose the penalty and the blend. They then join the counts and the users' histories.
    """
    items = np.sort(np.argsort(-popularity, kind="stable")[: min(np.count_nonzero(popularity), MOST_ITEMS)])
    if len(items) < 2:
        return model, None
    penalties = (np.sqrt(len(items)) * _PENALTIES).tolist()
    terms = ease(_summed(federation, model.users, items, VALIDATION), items, penalties)
    tried = federation.sum(blend_rankings(model=model, towers=0, terms=terms, blends=[1]))
    term, blend = terms[_UNVALIDATED], _BLENDS[_UNVALIDATED]
    if federation.enough(tried["users"]):
        best = int(tried["ndcg"].argmax())
        blended = federation.sum(blend_rankings(model=model, towers=1, terms=[terms[best]], blends=_BLENDS))
        blend = _BLENDS[blended["ndcg"].argmax()]
        line = _recalibrated(federation, _with_term(model, terms[best], blend))
        model = model.with_weights(model.weights | {"line": line})
        (term,) = ease(_summed(federation, model.users, items, TEST), items, [penalties[best]])
    alone = summed_ranking(federation, federation.sum(term_scores(plan=model.users, term=term)))
    return _with_term(model, term, blend), ranking_group(alone)
