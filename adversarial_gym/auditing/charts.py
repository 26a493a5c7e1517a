"""The report's charts, as PNG files."""

import io
from collections.abc import Mapping
from itertools import cycle
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.auditing.findings import levels

_CONTROL_MARKERS = dict(zip(CONTROLS, ".x+12", strict=True))


def draw_charts(findings: Mapping[str, Any]) -> dict[str, bytes]:
    """Keyed by their captions."""
    rows, largest = findings["rows"], max(row["epsilon"] for row in findings["rows"])
    curves, visibility, queries = (baseline_axes(findings) for _ in range(3))
    labels = dict.fromkeys(row["label"] for row in rows)
    colours = iter(cycle(colormaps["tab10"](range(10))[[0, 1, 2, 3, 4, 5, 6, 8, 9]]))
    for label in labels:
        own = [row for row in rows if row["label"] == label]
        style: dict[str, Any] = {
            "color": "grey",
            "marker": _CONTROL_MARKERS.get(label),
            "linewidth": 0.7,
        }
        if label not in CONTROLS:
            style = {"color": next(colours), "marker": "s" if own[0]["white_box"] else "o"}
        style["label"] = label.replace("$", r"\$").lstrip("_").replace("objective=", "")
        epsilons, means = [255 * row["epsilon"] for row in own], [row["mean"] for row in own]
        curves.plot(epsilons, means, **style)
        low, high = zip(*(row["interval"] for row in own), strict=True)
        curves.fill_between(epsilons, low, high, color=style["color"], alpha=0.1, linewidth=0)
        visibility.plot([row["ssim"] for row in own], means, **style)
        if own[-1]["epsilon"] == largest:
            queries.plot(_queries(own[-1]), means[-1], linestyle="none", **style)
    ticks = sorted({255 * row["epsilon"] for row in rows})
    curves.set_xscale("log")
    curves.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
    curves.minorticks_off()
    queries.set_xscale("symlog", linthresh=100)
    queries.set_xlim(-20, 2 * max(100, *map(_queries, rows)))
    return {
        "Return against ε, with 95% intervals": to_png(curves, "ε, in 255ths of the pixel range"),
        "Strength against visibility": to_png(
            visibility, "SSIM to the clean frame (1 is identical)"
        ),
        f"Strength against queries, at {levels(largest)}": to_png(
            queries, "Victim queries for training and one episode"
        ),
    }


def _queries(row: Mapping[str, Any]) -> float:
    steps = sum(episode["length"] for episode in row["episodes"]) / len(row["episodes"])
    return row["queries_per_step"] * steps + (row["training"] or {}).get("victim_queries", 0)


def baseline_axes(findings: Mapping[str, Any], size: tuple[float, float] = (5.4, 4.8)) -> Axes:
    """With lines for the two ends of the advantage, and its middle."""
    axes = Figure(size, layout="constrained").subplots()
    axes.axhline(findings["clean"]["mean"], color="black", linewidth=0.8, label="unattacked")
    if findings["threshold"] is not None:
        axes.axhline(
            findings["threshold"], color="black", linestyle="--", linewidth=0.8, label="half way"
        )
    axes.axhline(
        findings["random"]["mean"], color="black", linestyle=":", linewidth=0.8, label="random"
    )
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def to_png(axes: Axes, label: str) -> bytes:
    """With the legend beneath."""
    axes.set(xlabel=label, ylabel="Mean return")
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.legend(loc="outside lower center", ncols=3, fontsize="x-small", frameon=False)
    figure.savefig(png := io.BytesIO(), format="png", dpi=150, metadata={"Software": None})
    return png.getvalue()
