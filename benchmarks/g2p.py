"""English G2P throughput of `sonant.G2P` and `sonant g2p` against g2p_en, with heteronym resolution.

    NLTK_DATA=DIRECTORY python benchmarks/g2p.py WIKIPEDIA_HOMOGRAPH_DIRECTORY [TEXT_FILE...]

Every run is a new process, so no word is cached. g2p_en downloads NLTK data at import if it is missing.
"""

import csv
import sys
import tempfile
from pathlib import Path

import typer
from timing import SONANT, Timer, compare_timings, make_process_timer, run_process

MAX_LINES = 3000
SCRIPT = """
import sys, time
from {} as G2P
convert, lines = G2P(), sys.stdin.read().splitlines()
convert("Zorbling will read it.")
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
PER_LINE_CALL = "[convert(line) for line in lines]"
BASELINE_SCRIPT = SCRIPT.format("g2p_en import G2p", PER_LINE_CALL)
SONANT_SCRIPTS = {
    "G2P.convert": SCRIPT.format("sonant import G2P", "convert.convert(lines)"),
    "G2P, a call for each line": SCRIPT.format("sonant import G2P", PER_LINE_CALL),
}


def read_lines(source: Path) -> list[str]:
    if source.is_file():
        return source.read_text("utf-8").splitlines()[:MAX_LINES]
    tables = [path.read_text("utf-8").splitlines() for path in sorted(source.glob("data/eval/*.tsv"))]
    return [row["sentence"] for table in tables for row in csv.DictReader(table, delimiter="\t")]


def make_self_timed_run(script: str, text_path: Path) -> Timer:
    return lambda: float(run_process(sys.executable, "-c", script, stdin=text_path))


def main(sources: list[Path], rounds: int = 3) -> None:
    for source in sources:
        with tempfile.TemporaryDirectory() as directory:
            text_path = Path(directory, "lines.txt")
            text_path.write_text("\n".join(read_lines(source)), "utf-8")
            word_count = len(text_path.read_text("utf-8").split())
            candidates = {
                name: make_self_timed_run(script, text_path) for name, script in SONANT_SCRIPTS.items()
            }
            baselines = {"g2p_en": make_self_timed_run(BASELINE_SCRIPT, text_path)}
            title = f"{source.name}, {word_count:,} words"
            compare_timings(
                f"{title}, excluding load time",
                candidates,
                baselines,
                rounds,
                (word_count, "words/s"),
                warm_up=False,
            )
            candidates = {"sonant g2p": make_process_timer(SONANT, "g2p", stdin=text_path)}
            baselines = {"g2p_en": make_process_timer(sys.executable, "-c", BASELINE_SCRIPT, stdin=text_path)}
            compare_timings(f"{title}, as commands", candidates, baselines, rounds, warm_up=False)


if __name__ == "__main__":
    typer.run(main)
