"""The `sonant` command."""

import atexit
import errno
import gc
import sys

import typer

from sonant.errors import SonantError
from sonant_pipelines.commands import (
    align,
    compare,
    export,
    g2p,
    heteronyms,
    inspect,
    operations,
    project,
    score,
    select,
    serve,
    transcribe,
)
from sonant_pipelines.runtime import telemetry

app = typer.Typer(
    help="Train a speech recogniser from untranscribed audio, a little transcribed audio and plain text.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(project.init)
app.command()(operations.run)
app.command()(operations.up)
app.command()(operations.promote)
app.command()(operations.rollback)
app.command()(serve.serve)
app.command()(operations.node)
app.command()(project.upgrade)
app.command()(project.stage)
app.command()(inspect.inspect)
app.command()(g2p.g2p)
app.add_typer(heteronyms.app, name="heteronyms")
app.command()(transcribe.transcribe)
app.command()(align.align)
app.command()(score.score)
app.command()(compare.compare)
app.command()(select.select)
app.command()(export.export)


def main() -> None:
    telemetry.disable_telemetry()
    # Garbage collection over torch's and MLflow's objects takes seconds during import and at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="sonant")
    except (SonantError, OSError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            sys.exit(f"error: the disk is full ({error}). Free some space and rerun to resume.")
        sys.exit(f"error: {error}")
