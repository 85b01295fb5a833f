"""Log messages and progress bars on stderr; stdout is reserved for results."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Messages quote user text, which must not be interpreted as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def log_message(message: str) -> None:
    console.print(message)


def create_progress_bar() -> Progress:
    """The bar is shown only on a terminal, and cleared on completion."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
