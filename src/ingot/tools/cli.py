"""The `ingot` command. Each subcommand imports torch only if it needs it, so that help comes at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Annotated

import typer
from rich.filesize import decimal

from ingot.errors import Error
from ingot.options import Options
from ingot.runtime.cache import DiskCache

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
cache = typer.Typer(no_args_is_help=True, help="Inspect or empty the cache of compiled kernels.")
app.add_typer(cache, name="cache")


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except Error as error:
        typer.echo(f"ingot: {error}", err=True)
        raise typer.Exit(1) from None


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"ingot {version('ingot-compiler')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A tensor compiler for PyTorch: torch.compile(model, backend="ingot")."""
    with _errors_as_messages():
        Options.resolve()  # a bad INGOT_ variable is reported before any work


@app.command()
def demo(steps: Annotated[int, typer.Option(min=2, help="Training steps for each side.")] = 150) -> None:
    """Train a small GPT, eager and compiled, and compare them."""
    from ingot.tools.demo import compare

    with _errors_as_messages():
        compare(steps)


@app.command()
def doctor() -> None:
    """Check that this machine can compile and run kernels."""
    from ingot.tools.cli_doctor import examine

    if not examine():
        raise typer.Exit(1)


def _disk_cache() -> DiskCache:
    return DiskCache.for_options(Options.resolve(given={"cache": True}))


@cache.command()
def info() -> None:
    """Show where the cache is, and how full."""
    disk = _disk_cache()
    sizes = [entry.size for entry in disk.entries()]
    typer.echo(
        f"folder   {disk.folder}\nentries  {len(sizes)}\nsize     {decimal(sum(sizes))} of {decimal(disk.limit)}"
    )


@cache.command()
def clear() -> None:
    """Delete every entry."""
    disk = _disk_cache()
    before = {entry.path for entry in disk.entries()}
    disk.clear()
    left = before & {entry.path for entry in disk.entries()}
    typer.echo(f"deleted {len(before - left)} of {len(before)} entries in {disk.folder}")
    if left:
        raise typer.Exit(1)
