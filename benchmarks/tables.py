"""Printing Markdown tables, one row at a time."""


def print_header(*titles: str) -> None:
    """Start a table with one column for each title."""
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: object) -> None:
    """Print one row, and flush it so that a long run shows progress."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
