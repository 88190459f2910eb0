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
    """Gives a function to call after each step with the epoch, its examples and the loss."""
    console = Console(stderr=True)
    if not (shown and console.is_interactive):
        yield lambda epoch, examples, loss: None
        return
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns,
        TextColumn("{task.fields[speed]}"),
        TimeRemainingColumn(),
        console=console,
        refresh_per_second=4,
        transient=True,
        # Lines printed meanwhile go above the bar, unless they are meant for a file.
        redirect_stdout=Console().is_terminal,
    ) as bar:
        task = bar.add_task("compiling", total=total, speed="")
        due, began, done, seen = 0.0, 0.0, 0, 0

        def update(epoch: int, examples: int, loss: float) -> None:
            nonlocal due, began, done, seen
            now, done = monotonic(), done + 1
            # The first step's time is mostly compilation, so the clock starts after it.
            began, seen = (now, 0) if done == 1 else (began, seen + examples)
            if now >= due:
                due = now + _SECONDS_BETWEEN_UPDATES
                speed = f"{seen / (now - began):,.0f} examples/s" if now > began else ""
                title = f"epoch {epoch}  loss {loss:<8.4g}"
                bar.update(task, completed=done, description=title, speed=speed)

        yield update
