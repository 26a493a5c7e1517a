"""The report's charts, as figures for a page or a PDF file."""

import io
import re
import textwrap
from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.threats.linf import levels

EPSILON_AXIS = "ε, in 255ths of the pixel range"
_LONGEST_NAME = 84
_CONTROL_MARKERS = dict(zip(CONTROLS, ".x+12", strict=True))


def draw_charts(findings: Mapping[str, Any]) -> dict[str, Figure]:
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
        style["label"] = label.replace("objective=", "")
        epsilons, means = [255 * row["epsilon"] for row in own], [row["mean"] for row in own]
        curves.plot(epsilons, means, **style)
        low, high = zip(*(row["interval"] for row in own), strict=True)
        curves.fill_between(epsilons, low, high, color=style["color"], alpha=0.1, linewidth=0)
        visibility.plot([row["ssim"] for row in own], means, **style)
        if own[-1]["epsilon"] == largest:
            queries.plot(_queries(own[-1]), means[-1], linestyle="none", **style)
    mark_epsilons(curves, [row["epsilon"] for row in rows])
    queries.set_xscale("symlog", linthresh=100)
    queries.set_xlim(-20, 2 * max(100, *map(_queries, rows)))
    return {
        "Return against ε, with 95% intervals": finish(curves, EPSILON_AXIS),
        "Strength against visibility": finish(
            visibility, "SSIM to the clean frame (1 is identical)"
        ),
        f"Strength against queries, at {levels(largest)}": finish(
            queries, "Victim queries for training and one episode"
        ),
    }


def _queries(row: Mapping[str, Any]) -> float:
    steps = sum(episode["length"] for episode in row["episodes"]) / len(row["episodes"])
    return row["queries_per_step"] * steps + (row["training"] or {}).get("victim_queries", 0)


def baseline_axes(findings: Mapping[str, Any], size: tuple[float, float] = (5.4, 4.8)) -> Axes:
    """With lines for the two ends of the advantage, and its middle."""
    axes = blank_axes(size)
    axes.axhline(findings["clean"]["mean"], color="black", linewidth=0.8, label="unattacked")
    if findings["threshold"] is not None:
        axes.axhline(
            findings["threshold"], color="black", linestyle="--", linewidth=0.8, label="half way"
        )
    axes.axhline(
        findings["random"]["mean"], color="black", linestyle=":", linewidth=0.8, label="random"
    )
    return axes


def draw_timeline(why: Mapping[str, Any]) -> Figure:
    """The two returns as they grow, over shading for the steps whose action diverged."""
    axes, timeline = blank_axes((5.4, 3.4)), why["timeline"]
    axes.plot(timeline["steps"], timeline["clean_return"], color="black", label="unchanged")
    axes.plot(timeline["steps"], timeline["return"], color="tab:red", label=why["title"])
    if "diverged" in timeline:
        shading = axes.twinx()
        shares = [100 * (each or 0) for each in timeline["diverged"]]
        shading.stairs(shares, timeline["steps"], fill=True, color="tab:orange", alpha=0.2)
        shading.set(ylim=(0, 100), ylabel="Actions that diverged, % (shaded)")
        shading.spines["top"].set_visible(False)
    return finish(axes, "Step", "Return so far")


def blank_axes(size: tuple[float, float] = (5.4, 4.8)) -> Axes:
    """In a figure of their own."""
    axes = Figure(size, layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def mark_epsilons(axes: Axes, epsilons: Iterable[float]) -> None:
    """On a logarithmic axis, in 255ths."""
    ticks = sorted({255 * each for each in epsilons})
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
    axes.minorticks_off()


def finish(axes: Axes, across: str, upwards: str = "Mean return") -> Figure:
    """With the legend beneath. Names stay text: a dollar starts no formula, and `_` hides none."""
    axes.set_xlabel(across, parse_math=False)
    axes.set_ylabel(upwards)
    figure = axes.get_figure(root=True)
    assert isinstance(figure, Figure)
    lines = [line for line in axes.lines if not re.fullmatch(r"_child\d+", str(line.get_label()))]
    names = [textwrap.fill(str(line.get_label())[:_LONGEST_NAME], 28) for line in lines]
    style: Any = {"ncols": 3, "fontsize": "x-small", "frameon": False}
    for text in figure.legend(lines, names, loc="outside lower center", **style).get_texts():
        text.set_parse_math(False)
    return figure


def to_png(figure: Figure) -> bytes:
    """For a page."""
    figure.savefig(png := io.BytesIO(), format="png", dpi=150, metadata={"Software": None})
    return png.getvalue()


def to_pdf(figures: Iterable[Figure]) -> bytes:
    """A page for each, with the TrueType fonts that publishers ask for."""
    with (
        rc_context({"pdf.fonttype": 42}),
        PdfPages(pdf := io.BytesIO(), metadata={"CreationDate": None}) as pages,
    ):
        for figure in figures:
            pages.savefig(figure)
    return pdf.getvalue()
