"""Progress in a terminal. Text from users' files is never taken for markup."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bars

from fedlens.progress import Advance, Event


class Display:
    """Rounds move a bar in a terminal, and are printed as lines anywhere else."""

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar: Bars | None = None

    def show(self, event: Event) -> None:
        if event["kind"] == "round" and self._console.is_terminal:
            if self._bar is None:
                columns = TextColumn(" "), BarColumn(24), TextColumn("{task.description}")
                self._bar = Bars(*columns, console=self._console)
                self._bar.add_task("")
                self._bar.start()
            (task,) = self._bar.task_ids
            self._bar.update(task, description=event["text"], completed=event["round"], total=event["rounds"])
        elif event["kind"] == "stage":
            self.close()
            self._console.print(event["text"], style="bold")
        else:
            self._console.print("  " + event["text"])

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


@contextmanager
def row_bar(title: str) -> Iterator[Advance]:
    """Show a bar with the time that remains, in a terminal only."""
    console = Console(stderr=True)
    with Bars(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, rows: bar.update(task, completed=done, total=rows)
