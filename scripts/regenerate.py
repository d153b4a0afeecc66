"""Write the files that follow from the code: jobs/, docs/settings.md and docs/errors.md. A test checks them."""

import json
from functools import reduce
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from fedlens.config import leaves
from fedlens.errors import REASONS
from fedlens.flare.job import full_settings, stock_job
from fedlens.methods import METHODS
from fedlens.privacy.policy import Policy

ROOT = Path(__file__).resolve().parents[1]
OPENING = """\
# Settings

Give a setting as `--set KEY=VALUE` to `fedlens run`, `export` or `check`, or edit `app/config/settings.json` in a job
folder. A list is `a,b,c` or JSON, and `null` unsets. A setting by column takes the column's name last, as in
`data.missing.chol=0`. A job's defaults come first, then its preset, then your settings.

`scripts/regenerate.py` writes this page from the code.
"""
ERRORS = """\
# A site's errors

An error's own text may quote a cell, so it stays at the site, in `fedlens/errors.log` in the site's kit. The server is
told only a code, and the name of the column, setting or step that it concerns. The job then stops with the site's name
and the sentence below. Once the cause is mended, [resume the job](deployment.md#faults).

`scripts/regenerate.py` writes this page from the code.

| Code | The message and its remedy |
| --- | --- |
"""


def errors_page() -> str:
    return ERRORS + "".join(f"| `{code}` | The site {REASONS[code].format('NAME')}. |\n" for code in sorted(REASONS))


def shown(value: Any) -> str:
    return f"`{','.join(map(str, value)) if value and isinstance(value, list) else json.dumps(value).strip(chr(34))}`"


def choices(kind: Any) -> list[str]:
    """The words that a setting of this type takes."""
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [word for inner in get_args(kind) for word in choices(inner)]


def meaning(field: FieldInfo) -> str:
    words = [f"`{word}`" for word in choices(field.annotation)]
    return f"{field.description} It takes {', '.join(words[:-1])} or {words[-1]}." if words[1:] else field.description


def rows_of(job: str) -> dict[str, tuple[str, str, str]]:
    """Each setting's default, its value under the preset if that is another, and its meaning."""
    method, rows = METHODS[job], {}
    preset = {"preset": "paper"} if method.paper else {}
    for name, field in leaves(method.settings):
        default, paper = (reduce(dict.get, name.split("."), full_settings(method, chosen)) for chosen in ({}, preset))
        rows[name] = shown(default), shown(paper) if paper != default and name != "preset" else "", meaning(field)
    return rows


def job_section(job: str) -> str:
    """The main job has all its settings. Another has those in which it differs."""
    main, rows = rows_of("fedshap_fcm"), rows_of(job)
    if not METHODS[job].paper:
        main = {name: (default, "", text) for name, (default, _, text) in main.items()}
    shared = [name for name, row in rows.items() if row == main.get(name) and job != "fedshap_fcm"]
    lines = [f"## {job}", "", "| Setting | Default | `--preset paper` | Meaning |", "| --- | --- | --- | --- |"]
    lines += [f"| `{name}` | {' | '.join(row)} |" for name, row in rows.items() if name not in shared]
    if shared and main.keys() <= rows.keys():
        lines += [
            "",
            f"Its other settings are those of `fedshap_fcm`. [The job's page]({job}.md) names any that it refuses.",
        ]
    elif shared:
        lines += ["", f"These are as in `fedshap_fcm`: {', '.join(f'`{name}`' for name in shared)}."]
    return "\n".join([*lines, ""])


def settings_page() -> str:
    parts = [OPENING, *map(job_section, METHODS)]
    policy = [f"| `{name}` | {shown(field.default)} | {field.description} |" for name, field in leaves(Policy)]
    how = "Only a site sets these: `fedlens site --policy KEY=VALUE`. A budget is `budget.epsilon=8`.\n"
    return "\n".join(
        [*parts, "## A site's policy\n", how, "| Key | Default | Meaning |", "| --- | --- | --- |", *policy, ""]
    )


def generated() -> dict[Path, bytes]:
    folders = {
        ROOT / "jobs" / job / path: content
        for job, method in METHODS.items()
        for path, content in stock_job(method).files().items()
    }
    return folders | {
        ROOT / "docs/settings.md": settings_page().encode(),
        ROOT / "docs/errors.md": errors_page().encode(),
    }


if __name__ == "__main__":
    for path, content in generated().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
