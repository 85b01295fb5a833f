"""Packs the GPU check into one archive. `make gpu-check` runs this.

    python benchmarks/gpu_check/pack.py AN4 LIBRISPEECH SITE ARCHIVE

Features and labels are prepared here, so the GPU machine needs neither PyAV nor the G2P packages. `SITE`
holds the small packages that such a machine lacks.
"""

import sys
import tarfile
from pathlib import Path

import numpy as np
import typer

REPOSITORY = Path(__file__).absolute().parents[2]
sys.path += [str(REPOSITORY / "benchmarks"), str(REPOSITORY / "tests")]

import steps  # noqa: E402
from librispeech import read_transcripts  # noqa: E402

from conftest import prepare_enriched_project, prepare_project  # noqa: E402
from sonant_pipelines.project import layout  # noqa: E402
from sonant_pipelines.stages import lm  # noqa: E402

MAX_ARCHIVE_BYTES = 60_000_000
LIBRISPEECH_UTTERANCES = 160

# Stored features are rounded to these steps, so that they compress: 0.5 dB, and 8-bit samples.
FBANK_STEP, WAVEFORM_STEP = 2**-3, 2**-7

SOURCES = [
    *("components/sonant", "pipelines/sonant_pipelines", "benchmarks/gpu_check", "benchmarks/jobs.py"),
    *("tests/tiny.py", "tests/checkpoints.py", "tests/training/test_cuda.py"),
    *("tests/objectives/test_ctc_kernel.py", "tests/models/format-1", "tests/models/format-2"),
]
EXCLUDED_NAMES = {"__pycache__", "untranscribed"}


def add_path(archive: tarfile.TarFile, path: Path, name: str | Path) -> None:
    def filter_member(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member_path = Path(member.name)
        return None if member_path.name in EXCLUDED_NAMES or member_path.suffix == ".npz" else member

    archive.add(path, f"gpu-check/{name}", filter=filter_member)


def add_artifacts(archive: tarfile.TarFile, name: str, rounding_step: float | None = None) -> None:
    """Add the features, labels and any language model of the project in the working directory."""
    for shard in layout.FEATURES.rglob("*.f16") if rounding_step else []:
        values = np.fromfile(shard, np.float16).astype(np.float32)
        (np.round(values / rounding_step) * rounding_step + 0).astype(np.float16).tofile(shard)  # no -0
    for directory in filter(Path.exists, (layout.FEATURES, layout.LABELS, layout.LANGUAGE_MODEL)):
        add_path(archive, directory, Path("data", name, directory))


def main(an4: Path, librispeech: Path, site: Path, output: Path) -> None:
    an4, output = an4.absolute(), output.absolute()
    transcripts = list(read_transcripts(librispeech.absolute()).items())
    output.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(output, "w:gz", compresslevel=5, dereference=True) as archive:
        for source in SOURCES:
            add_path(archive, REPOSITORY / source, source)
        add_path(archive, site, "site")
        add_path(archive, Path(__file__).with_name("run.sh"), "run.sh")
        add_path(archive, Path(__file__).with_name("fixtures.py"), "tests/conftest.py")
        for name, prepare in {"prepared": prepare_project, "enriched": prepare_enriched_project}.items():
            with steps.enter_temporary_directory():
                prepare(Path.cwd())
                add_artifacts(archive, name)
        with steps.prepare_recipe("an4", an4) as params:
            lm.run(params)
            add_artifacts(archive, "an4", FBANK_STEP)
            Path("params.json").write_text(params.model_dump_json(include={"encoder", "finetune"}))
            add_path(archive, Path("params.json"), "data/an4/params.json")
        with steps.enter_temporary_directory():
            manifest = steps.write_manifest(
                dict(transcripts[:: -(-len(transcripts) // LIBRISPEECH_UTTERANCES)])
            )
            sections = {"featurize": {"kind": "waveform"}, "label": {"tokens": {"kind": "char"}}}
            with steps.prepare_corpus([{"path": manifest, "split": "train"}], **sections):
                add_artifacts(archive, "librispeech", WAVEFORM_STEP)
    if (size := output.stat().st_size) > MAX_ARCHIVE_BYTES:
        sys.exit(f"error: {output} has {size:,} bytes; the limit is {MAX_ARCHIVE_BYTES:,}")
    print(f"Wrote {output} ({size / 1e6:.0f} MB). On the GPU machine:")
    print(f"  tar xzf {output.name} && sh gpu-check/run.sh")


if __name__ == "__main__":
    typer.run(main)
