"""Draw compression-choices.png beside this file.

The perplexities are those of guides/choose-compression.md, and the speeds those of "Decoding" in
reference/benchmarks.md.
"""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

DENSE_PERPLEXITY = 18.52
# For each family's marker, its points: a label, the perplexity, and the speed-up by batch size.
FAMILIES = {
    ("Pruned", "o"): [("50%", 27.2, {1: 1.40, 16: 1.30})],
    ("Thresholds", "s"): [("40%", 22.5, {1: 1.49}), ("60%", 112.8, {1: 1.96})],
    ("Pruned and thresholds", "^"): [
        ("50% of both", 43.99, {1: 2.02}),
        ("60% of both", 101.6, {1: 2.63}),
    ],
    ("Quantized", "D"): [
        ("8 bits", 18.51, {1: 1.77, 16: 1.23}),
        ("4 bits", 19.92, {1: 2.69, 16: 2.22}),
    ],
    ("4 bits and thresholds", "v"): [
        ("4 bits, 25%", 20.85, {1: 3.02}),
        ("4 bits, 40%", 24.31, {1: 3.31}),
    ],
}

figure = Figure(figsize=(10.9, 4.2), layout="constrained")
panels = figure.subplots(1, 2, sharex=True, sharey=True)
for panel, batch in zip(panels, (1, 16), strict=True):
    for (family, marker), rows in FAMILIES.items():
        points = {label: (x, speeds[batch]) for label, x, speeds in rows if batch in speeds}
        xs = [x for x, _ in points.values()]
        panel.plot(xs, [y for _, y in points.values()], marker=marker, label=family)
        for label, point in points.items():
            panel.annotate(label, point, xytext=(6, -9), textcoords="offset points", fontsize=9)
    panel.plot(DENSE_PERPLEXITY, 1, "k*", markersize=9, label="Dense")
    panel.axhline(1, color="gray", linestyle="--", linewidth=1)
    panel.set(xscale="log", xlim=(16.5, 170), xlabel="Perplexity of SmolLM2-135M on WikiText-2")
    panel.set_title(f"Decoding a 13B on an H100, batch {batch}")
    panel.grid(alpha=0.3)
panels[0].xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
panels[0].xaxis.set_major_formatter("{x:,.0f}")
panels[0].xaxis.set_minor_formatter(NullFormatter())
panels[0].set_ylabel("× dense")
panels[1].legend(loc="upper right")
figure.savefig(Path(__file__).with_name("compression-choices.png"), dpi=120)
