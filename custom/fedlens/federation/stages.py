"""Stages: the named parts of a job, by which its draws are seeded, its journal is keyed and its budget is shared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_type_hints

from pydantic import ConfigDict, TypeAdapter

from fedlens.arrays import fingerprint, plain
from fedlens.federation.federation import Federation, Position
from fedlens.federation.steps import Step
from fedlens.privacy.budget import Share
from fedlens.privacy.policy import Protection

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Stage(Generic[P, R]):
    name: str
    title: str
    uses: "Sequence[Step[...] | Stage[..., Any]]"
    share: Share | None
    function: Callable[Concatenate[Federation, P], R]

    def steps(self, protection: Protection) -> list[Step[...]]:
        """List all that this stage, or one inside it, may ask of a site under `protection`."""
        nested = [used.steps(protection) if isinstance(used, Stage) else [used] for used in self.uses]
        return [step for steps in nested for step in steps if protection in step.under]

    def __call__(self, federation: Federation, /, *components: P.args, **reads: P.kwargs) -> R:
        key = fingerprint(self.name, {name: getattr(value, "digest", value) for name, value in reads.items()})
        progress, title = federation.progress, self.title.format(**reads)
        stored = federation.record.read(f"{key}-outcome")
        if title:
            progress.stage(f"{title}: done earlier" if stored else title)
        if stored:
            for note in stored["notes"]:
                progress.note(note)
        else:
            steps = {step.name for step in self.steps(federation.protection)}
            earlier_notes = len(progress.notes)
            with federation.at(Position(self.name, key, title, steps, self.share)):
                outcome = self.function(federation, *components, **reads)
            stored = {"outcome": plain(outcome), "notes": progress.notes[earlier_notes:]}
            federation.record.write(f"{key}-outcome", stored)
            federation.record.journal.remove(f"{key}.")
        # Also when it was just computed, so that a resumed job goes on from the very same value.
        return self._outcome.validate_python([stored["outcome"]])[0]

    @cached_property
    def _outcome(self) -> TypeAdapter[list[R]]:
        """It is wrapped in a list, since pydantic takes no config for a dataclass itself."""
        kind = get_type_hints(self.function)["return"]
        return TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[valid-type]


def stage(
    name: str, uses: Sequence[Step[...] | Stage[..., Any]], *, title: str = "", share: Share | None = None
) -> Callable[[Callable[Concatenate[Federation, P], R]], Stage[P, R]]:
    """Make a function on the server a stage, which may run only the steps and the inner stages that it `uses`.

    Its keyword arguments are all that it reads, and make its key in the journal; one with a `digest` counts as that.
    Positional ones, after the federation, are for the job's components. Its outcome is journalled as the annotated
    type, so a resumed job skips it. `title` is shown to the user, and may name keyword arguments in braces. Under
    differential privacy its releases are paid from `share`.
    """
    return lambda function: Stage(name, title, uses, share, function)
