"""The recommender's columns: those of users go through a table's agreement, and settings must name real ones."""

from collections.abc import Sequence

from fedlens.data.targets import Binary
from fedlens.errors import FedlensError, suggestion
from fedlens.federation import Federation
from fedlens.reading import find
from fedlens.recommender.agreement import agree_on_users, prepare_columns
from fedlens.recommender.folder import Layout
from fedlens.recommender.users import FIELDS, UserInputs
from fedlens.tables.columns.agreement import Given, NoColumns, agree_on_columns
from fedlens.tables.columns.header import DataSettings

_NO_TARGET = Given({}, Binary(name="", classes=("no", "yes")))


def agree_on_inputs(
    federation: Federation, layout: Layout, of_items: Sequence[str] | None, *, published: bool
) -> tuple[UserInputs, dict[str, str]]:
    """Also return the reason for each column that is set aside. `of_items` are the catalogue's, if it is at hand."""
    users = agree_on_users(federation, layout=layout, centred=not published)
    known = [*users.names, *(of_items or ())]
    for name in layout.drop if of_items is not None else ():
        if not find(name, [*known, *layout.columns.values()]):
            raise FedlensError(f"data.drop names '{name}', which no user or item has.{suggestion(name, known)}")
    for ours in FIELDS:
        if (theirs := layout.columns.get(ours)) and not find(ours, users.names):
            raise FedlensError(f"data.columns.{ours} names '{theirs}', which no user has.{suggestion(theirs, known)}")
    if not users.further:
        return users.inputs, users.set_aside
    federation.tell(prepare_columns(layout=layout, names=users.further))
    declared = {
        setting: {name: value for name, value in getattr(layout, setting).items() if find(name, ["*", *users.further])}
        for setting in ("missing", "types", "values")
    }
    declared["types"] |= {name: "categorical" for name in FIELDS if name in users.further}
    data = DataSettings.model_validate(dict(declared, target="", group="user_id", validation=0, test=0))
    try:
        agreed = agree_on_columns(federation, data=data, given=_NO_TARGET)
        further, set_aside = agreed.plan.columns.features, agreed.set_aside
        for warning in agreed.warnings:
            federation.progress.note(warning)
    except NoColumns as none:
        further, set_aside = (), none.set_aside
    set_aside = {name: reason for name, reason in set_aside.items() if name != "user_id"}
    return users.inputs.model_copy(update={"further": further}), users.set_aside | set_aside
