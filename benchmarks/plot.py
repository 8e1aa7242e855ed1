"""Draws docs/performance.svg from the last `make bench`."""

import json

import matplotlib.pyplot as plt

from benchmarks.harness import HERE, WORK

results = json.loads((WORK / "memory.json").read_text())
floor = results.pop("floor")[0]
plt.rcParams["svg.fonttype"] = "none"
figure, axes = plt.subplots(figsize=(7, 5), layout="constrained")
colours = ["#999999" if name.startswith(("PEFT", "llama")) else "#2a6fb0" for name in results]
bars = axes.barh(
    list(results), [seconds / floor for seconds, *_ in results.values()], color=colours
)
axes.bar_label(bars, fmt="%.2fx", padding=3)
axes.axvline(1, color="black", linewidth=0.8)
axes.set_xlabel("time over that of a checksummed copy (grey: peers, which hash nothing)")
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(HERE.parent / "docs" / "performance.svg", metadata={"Date": None, "Creator": None})
