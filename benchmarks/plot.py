"""Draws docs/performance.png from the output of `cpu.py --json`, given on stdin."""

import json
import sys
from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt

rows = [row for row in json.load(sys.stdin)["rows"] if "target" in row]
counts = Counter(row["model"] for row in rows)
# The model with experts has fewer rows, and targets of its own.
models = [model for model, count in counts.items() if count == max(counts.values())]
figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
for number, model in enumerate(models):
    own = [row for row in rows if row["model"] == model]
    places = [place + 0.8 * (number + 0.5) / len(models) - 0.4 for place in range(len(own))]
    bars = axes.barh(places, [row["ratio"] for row in own], 0.8 / len(models), label=model)
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white", fontsize=8)
places, targets = range(len(own)), [row["target"] for row in own]
axes.vlines(targets, [p - 0.45 for p in places], [p + 0.45 for p in places], "k", label="target")
peers = [list(row)[2] for row in own]
names = [row["what"].removeprefix("tokens/s, ").removeprefix("s for ") for row in own]
axes.set_yticks(places, [f"{name} / {peer}" for name, peer in zip(names, peers, strict=True)])
axes.invert_yaxis()
axes.set_xlabel("times as fast as the peer")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, loc="upper right")
figure.savefig(Path(__file__).parents[1] / "docs/performance.png", dpi=110)
