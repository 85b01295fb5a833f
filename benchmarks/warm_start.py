"""A warm run against a full run, after the demo's training manifest grows by 5%.

    python benchmarks/warm_start.py NEW_DIRECTORY

The champion trains on all but the last 1/21 of the rows. Prints the CPU seconds of each run's training
stages, including start-up, and then compares the warm model with the full one on test.
"""

import resource
import subprocess
import sys
from pathlib import Path

TRAINING_STAGES = ("pretrain", "finetune", "pseudo_label", "selftrain")


def get_child_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(project: Path) -> None:
    def run_command(*command: str) -> None:
        subprocess.run(command, cwd=project, check=True, stdout=sys.stderr)

    project.mkdir()
    run_command("sonant", "init", ".")
    manifest, params = project / "demo/train.jsonl", project / "params.yaml"
    rows, full_params = manifest.read_text().splitlines(keepends=True), params.read_text()
    manifest.write_text("".join(rows[: round(len(rows) / 1.05)]))
    run_command("dvc", "repro")
    run_command("sonant", "promote")
    manifest.write_text("".join(rows))
    warm_params = full_params.replace("warm_start: {enabled: false}", "warm_start: {enabled: true}")
    for name, text in {"warm": warm_params, "full": full_params}.items():
        params.write_text(text)
        run_command("dvc", "repro", "lm", "featurize")
        start_s = get_child_cpu_s()
        run_command("dvc", "repro", "--single-item", *TRAINING_STAGES)
        print(f"{name}: {get_child_cpu_s() - start_s:.0f} CPU seconds of training")
        run_command("dvc", "repro")
    subprocess.run(["sonant", "compare", "models:/sonant/3", "models:/sonant/2"], cwd=project, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if sys.argv[1:] else sys.exit(__doc__)
