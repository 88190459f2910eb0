"""Shows how `fit` is going. In a pipe or a file it writes nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Telling rich about a step costs as much as a small step does.
_SECONDS_BETWEEN_UPDATES = 0.1


def describe_epoch(number: int, epochs: int, results: Mapping[str, float]) -> str:
    figures = (
        f"{name.replace('_', ' ')} {value:{'.2%' if name.endswith('accuracy') else '.4g'}}"
        for name, value in results.items()
    )
    return "  ".join([f"epoch {number:>{len(str(epochs))}}/{epochs}", *figures])


@contextmanager
def progress_bar(total: int | None, shown: bool) -> Iterator[Callable[[int, int, float], None]]:
    """Gives a function to call with the epoch, the steps done and the present loss."""
    console = Console(stderr=True)
    if not (shown and console.is_interactive):
        yield lambda epoch, done, loss: None
        return
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        refresh_per_second=4,
        transient=True,
        # Lines printed meanwhile go above the bar, unless they are meant for a file.
        redirect_stdout=Console().is_terminal,
    ) as bar:
        task, due = bar.add_task("compiling", total=total), 0.0

        def update(epoch: int, done: int, loss: float) -> None:
            nonlocal due
            if (now := monotonic()) >= due:
                due = now + _SECONDS_BETWEEN_UPDATES
                bar.update(task, completed=done, description=f"epoch {epoch}  loss {loss:<8.4g}")

        yield update
