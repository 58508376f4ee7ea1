"""Draws best-so-far against time from the runs that bench_tuning.py saved. Needs matplotlib.

python scripts/plot_tuning.py FOLDER/tuning.json docs/tuning.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LINES = {
    "single": ("veritune, three runs", "#0072b2"),
    "helion": ("Helion, LFBOTreeSearch", "#d55e00"),
    "every": ("every config, compiled in parallel", "#999999"),
}


def main(runs: Path, picture: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    labelled = set()
    for run in (run for run in json.loads(runs.read_text()) if run["part"] in LINES):
        label, colour = LINES[run["part"]]
        before_the_call = run["process"] - run["seconds"]
        seconds = [before_the_call + at for at, _ in run["curve"]] + [run["process"]]
        shares = [min(1.0, run["best_us"] / time_us) for _, time_us in run["curve"]] + [run["share"]]
        axes.step(seconds, shares, where="post", color=colour, label=None if label in labelled else label)
        axes.plot(seconds[-1], shares[-1], "o", color=colour)
        labelled.add(label)
    axes.set(xlabel="seconds from the start of the process; a dot is the end of the tuning", xlim=(0, None))
    axes.set(ylabel="share of the best config's speed", ylim=(0.4, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(picture, metadata={"Date": None, "Creator": None} if picture.suffix == ".svg" else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
