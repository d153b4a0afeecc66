"""Sites agree on their users' gender, age and location, and find which further columns they all have."""

from dataclasses import dataclass

import numpy as np

from fedlens.data.labels import MAX_CATEGORIES, label_counts, united
from fedlens.errors import FedlensError, Refusal, quoted
from fedlens.federation import Blurred, Federation, Header, Labels, Site, Sum, Votes, stage, step
from fedlens.reading import find, label_key
from fedlens.recommender.folder import DROPPED, Layout
from fedlens.recommender.site_users import site_records
from fedlens.recommender.users import FIELDS, MEN, WOMEN, UserInputs, ages, has_age_bands

_USUAL_AGE, _AGE_SPREAD = 40, 15  # years: ages are summed in these units, in which one person adds about 1


@step("the names of the columns of the users table")
def user_columns(site: Site, *, layout: Layout) -> Header:
    return Header(site_records(site, layout).users.names)


@step("the genders and locations that at least the smallest group of this site's users share")
def common_user_labels(site: Site, *, layout: Layout) -> Labels:
    users = site_records(site, layout).users
    if len(users) < site.policy.min_group:
        raise Refusal("too_few_rows")
    counts = {name: label_counts(users.labels(name)) if name in users else {} for name in ("gender", "location")}
    return Labels(counts, len(users))


@step(
    "the number of users with an age, the sums of their ages and of its square, and whether ages come in bands",
    {"moments": Blurred("3"), "bands": Votes()},
)
def age_moments(site: Site, *, layout: Layout) -> Sum:
    users = site_records(site, layout).users
    values = np.zeros(0) if (bands := has_age_bands(users)) else (ages(users) - _USUAL_AGE) / _AGE_SPREAD
    known = values[np.isfinite(values)]
    sums = {"moments": [len(known), known.sum(), known @ known], "bands": bands}
    return Sum(sums, len(known), behind={"bands": len(users)})


@step("nothing: the site takes these columns of its users for the steps on columns")
def prepare_columns(site: Site, *, layout: Layout, names: list[str]) -> None:
    users = site_records(site, layout).users
    site.prepared = users.frame[[users.resolve(name) for name in ["user_id", *names]]]


@dataclass(frozen=True)
class UserAgreement:
    inputs: UserInputs
    names: list[str]  # of all columns
    further: list[str]  # the columns that remain to be agreed on, as a table's are
    set_aside: dict[str, str]  # the reason, by column


@stage("users", [user_columns, common_user_labels, age_moments], title="Agreeing on users")
def agree_on_users(federation: Federation, *, layout: Layout, centred: bool) -> UserAgreement:
    """The range of ages is the mean ± 2 standard deviations, so it is no one's extreme."""
    named = federation.each(common_user_labels(layout=layout))
    if len(locations := united(named, "location")) > MAX_CATEGORIES:
        raise FedlensError(f"There are {len(locations):,} locations, and the limit is {MAX_CATEGORIES:,}. Merge some.")
    sums, genders = federation.sum(age_moments(layout=layout)), united(named, "gender")
    (count, total, squares), bands = sums["moments"], bool(sums["bands"] > 0.5)
    if bands and federation.enough(count):
        raise FedlensError(
            "Some sites have ages in years, and others in bands. Write them alike, or set data.drop=age."
        )
    standard, square = (total / count, squares / count) if federation.enough(count) else (0.0, 1.0)
    mean = _USUAL_AGE + _AGE_SPREAD * standard
    spread = max(2 * _AGE_SPREAD * np.sqrt(max(square - standard**2, 0)), 1)
    women, unknown = _read_genders(federation, {label for answer in named.values() for label in answer["gender"]})
    gendered = any(label_key(label) in (*women, *MEN) for label in genders)
    has = {"gender": gendered, "age": federation.enough(count) and not bands, "location": locations}
    inputs = UserInputs(
        ages=(max(np.floor(mean - spread), 0), np.ceil(mean + spread)),
        locations=locations,
        centred=centred,
        women=women,
        men=MEN,
        absent=tuple(name for name in FIELDS if not has[name]),
    )
    headers = [answer["names"] for answer in federation.each(user_columns(layout=layout)).values()]
    names = list(dict.fromkeys(name for header in headers for name in header if not find(name, ["user_id", *FIELDS])))
    if unknown:
        names.append("gender")
    if bands:
        names.append("age")
    reason = "is not at every site" if centred else "is no input of the paper's towers"
    further = [name for name in names if centred and all(find(name, header) for header in headers)]
    further = [name for name in further if find(name, further) == name and not find(name, layout.drop)]
    set_aside = {name: DROPPED if find(name, layout.drop) else reason for name in names if not find(name, further)}
    return UserAgreement(inputs, sorted({name for header in headers for name in header}), further, set_aside)


def _read_genders(federation: Federation, labels: set[str]) -> tuple[tuple[str, ...], list[str]]:
    """Return the words for a woman, and the labels that mean neither a woman nor a man.

    Codings 0/1 and 1/2 agree that 1 is a man. Beside a 2, as in ISO 5218, 0 may mean unknown.
    """
    keys = set(map(label_key, labels))
    women = tuple(word for word in WOMEN if word != "0" or "2" not in keys)
    if "2" in keys:
        federation.progress.note("Gender is read as 1 for a man and 2 for a woman.")
    if unknown := sorted(label for label in labels if label_key(label) not in (*women, *MEN)):
        federation.progress.note(f"As a gender, {quoted(unknown)} is read as neither a woman nor a man.")
    return women, unknown
