"""The table of commands, and the one place where a failure becomes a message."""

import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from nearvote.cli.audit import audit
from nearvote.cli.build import build, compact, rebuild
from nearvote.cli.change import add, relabel, remove, rename, set_defaults
from nearvote.cli.classify import classify
from nearvote.cli.demo import demo
from nearvote.cli.evaluate import evaluate
from nearvote.cli.groups import flattened
from nearvote.cli.info import info
from nearvote.cli.messages import shown, tell
from nearvote.cli.serve import serve
from nearvote.cli.tune import tune

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "build": build,
    "serve": serve,
    "classify": classify,
    "evaluate": evaluate,
    "tune": tune,
    "audit": audit,
    "add": add,
    "remove": remove,
    "relabel": relabel,
    "rename": rename,
    "set": set_defaults,
    "rebuild": rebuild,
    "compact": compact,
    "info": info,
}
# These share the cache of embeddings. A server keeps nothing of its callers' pictures.
_OFFLINE = {"build", "rebuild", "classify", "evaluate", "tune", "audit", "add"}


@contextmanager
def _caching() -> Iterator[None]:
    from nearvote.features import caching_embeddings

    with shown(), caching_embeddings():
        yield


def create_app() -> typer.Typer:
    """The command. Its help is plain, since loading rich's layout would double the wait."""
    app = typer.Typer(
        add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["--help", "-h"]}
    )
    app.callback()(_nearvote)
    for name, command in COMMANDS.items():
        app.command(name)(flattened(command, around=_caching if name in _OFFLINE else shown))
    return app


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label that the terminal can't encode is no failure
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its C library would repeat each failure in lines of its own
    command = typer.main.get_command(create_app())
    try:
        return int(command.main(arguments or ["--help"], "nearvote", standalone_mode=False) or 0)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        message = error.format_message().replace(": Value error, ", ": ")  # pydantic's prefix, which typer passes on
        tell(f"Error: {message}\nSee `{context.command_path if context else 'nearvote'} --help`.")
        return error.exit_code
    except OSError as error:
        tell(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}.")
    except MemoryError:
        tell("Error: There is not enough memory. Try --limit, a smaller --size, or --shards.")
    except Exception as error:
        from nearvote.contract import NearvoteError

        if not isinstance(error, NearvoteError):
            raise
        tell(f"Error: {error}")
    return 1


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("nearvote", version("nearvote"))
        raise typer.Exit


def _nearvote(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Label images by the vote of their nearest labelled images. Start with `nearvote demo`."""
