"""`sonant select`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from sonant.errors import SonantError


def select(
    minutes: Annotated[float, Option(help="Maximum total duration of the clips.")],
    out: Annotated[Path, Option(metavar="DIRECTORY", help="Output directory; must be new or empty.")],
    suspects: Annotated[
        bool, Option("--suspects", help="Start with the training rows whose transcripts look wrong.")
    ] = False,
    exclude: Annotated[
        list[Path] | None,
        Option(metavar="DIRECTORY", help="An earlier selection that is not a source yet. Repeatable."),
    ] = None,
) -> None:
    """Write the clips most worth transcribing, with drafts, for a spreadsheet or Label Studio."""
    from sonant.utils.console import log_message
    from sonant_pipelines.integrations.ray.tasks import use_ray_executor
    from sonant_pipelines.project import layout
    from sonant_pipelines.project.run_lock import acquire_run_lock, load_effective_params

    if not 0 < minutes < float("inf"):
        raise SonantError(f"--minutes must be a positive number; got {minutes:g}")
    params = load_effective_params()
    from sonant.labeling.selection_files import SPREADSHEET_FILE, TASKS_FILE, write_selection
    from sonant_pipelines.orchestration.selection import check_output_directory, select_clips

    check_output_directory(out, params)
    with acquire_run_lock(log_message), use_ray_executor(params.compute.device):
        clips = select_clips(params, 60 * minutes, suspects, exclude or [])
    write_selection(clips, out)
    suspect_note = f", {(clips['note'] != '').sum():,} of them suspected label errors" if suspects else ""
    print(f"Selected {len(clips):,} clips, {clips['duration_s'].sum() / 60:.1f} min{suspect_note}.")
    print(f"Correct the drafts in {out / SPREADSHEET_FILE}, or import {out / TASKS_FILE} into Label Studio")
    print(f"and save its export in {out}. Then add this to ingest.sources in {layout.PARAMS}:")
    print(f"    - {{path: {json.dumps(str(out), ensure_ascii=False)}}}")
