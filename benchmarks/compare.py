"""Times Shardkeep beside other libraries and the bare storage, and prints medians in seconds.

Each contender gets a job of its own, with 8 CPU devices in all. `make bench` shows how to run it.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import contest
from jobs import Job

COLUMNS = ["stall", "save", "save CPU", "cold load", "warm load", "reshard", "MiB"]
CONTENDERS = [*contest.LIBRARIES, "storage"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["train", "many"])
    parser.add_argument("--who", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--processes", type=int, choices=[1, 2, 4, 8], default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", help="where to write; by default the temporary folder")
    options = parser.parse_args()

    print(f"| {options.workload}, {options.processes} process(es) | {' | '.join(COLUMNS)} |")
    for name in options.who:
        rounds = []
        with (
            tempfile.TemporaryDirectory(dir=options.dir) as folder,
            Job(options.processes, 8 // options.processes) as job,
        ):
            for number in range(options.rounds):
                path = Path(folder, str(number)).resolve()
                ranks = job.run(contest.play, options.workload, name, path)
                combine = {column: sum if column == "save CPU" else max for column in ranks[0]}
                rounds.append({c: how(rank[c] for rank in ranks) for c, how in combine.items()})
                shutil.rmtree(path)
        medians = {column: statistics.median(r[column] for r in rounds) for column in rounds[0]}
        cells = (
            f"{medians[c]:.{0 if c == 'MiB' else 3}f}" if c in medians else "" for c in COLUMNS
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
