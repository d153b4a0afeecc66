"""Which settings of the data can be obeyed where an earlier result has decided the columns and the hold-out."""

from fedlens.data import Numeric, Plan
from fedlens.data.targets import Binary, Task
from fedlens.errors import FedlensError
from fedlens.reading import find, positions
from fedlens.tables.columns.header import DataSettings


def check_columns(plan: Plan, data: DataSettings, task: Task | None) -> None:
    """Refuse a setting that contradicts the result, which would otherwise go unheeded."""
    schema, target = plan.columns, plan.columns.target
    if data.target and not data.target.isdecimal() and find(data.target, [target.name]) is None:
        raise FedlensError(f"The earlier result predicts '{target.name}', not '{data.target}'.")
    positive = [*target.positive, *target.classes[1:]] if isinstance(target, Binary) else []
    positive += [schema.reading.entries([target.name])[target.name].values.get(code, code) for code in positive]
    kinds = {feature.name: feature.kind for feature in schema.features}
    numbers = [feature for feature in schema.features if isinstance(feature, Numeric)]
    contradicted = {
        "task": task not in (None, target.task),
        "data.positive": bool((positions(positive, data.positive) < 0).any()),
        "data.drop": any(find(name, schema.names) for name in data.drop if not name.isdecimal()),
        "data.types": any(kinds.get(find(name, schema.names) or "", kind) != kind for name, kind in data.types.items()),
        "data.scaling": data.scaling == "minmax" and any(one != one.min_max_scaled() for one in numbers),
    }
    if setting := next((name for name, wrong in contradicted.items() if wrong), None):
        raise FedlensError(
            f"{setting} differs from the earlier result, whose columns and target are kept. Leave it out."
        )


def check_holdout(plan: Plan, data: DataSettings) -> str | None:
    """Refuse test rows that trained the result, and return a note if the usual share gives way to a smaller one."""
    earlier = plan.holdout
    if data.time and not (earlier.time and find(data.time, [earlier.time])):
        raise FedlensError(
            "The earlier result was not split by that data.time, and its hold-out is kept. Leave it out."
        )
    if data.test not in (earlier.test, DataSettings().test, 0) and (data.test > earlier.test or earlier.time):
        raise FedlensError(
            f"--start keeps the earlier result's hold-out, whose data.test is {earlier.test:g}, since the other rows "
            "trained it. To score it on all rows of new data, run validate_model with --model."
        )
    if data.test > earlier.test:
        return f"data.test is {earlier.test:g}, as in the earlier result. validate_model scores it on all rows."
    return None
