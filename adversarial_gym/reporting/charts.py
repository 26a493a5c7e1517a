"""The charts of reports and comparisons, as figures for a page or a PDF file."""

import io
import re
import textwrap
from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.reporting.scales import ACCESSES, Findings, Scale, is_control, scales_of
from adversarial_gym.runtime.pages import embed

_LONGEST_NAME = 84  # three lines of a legend
_LARGE = (5.4, 4.8)  # inches
_SMALL = (5.4, 3.4)  # for a chart whose legend is short
_COLOURS = [f"C{index}" for index in range(10) if index != 7]  # grey is for the controls
_CONTROL_MARKERS = dict(zip(CONTROLS, ".x+12", strict=True))


def draw_report(found: Findings) -> dict[str, Figure]:
    """A chart for each natural factor by its name, or those of the attacks by their captions."""
    figures = {}
    for scale in scales_of(found):
        if scale.threat.chosen:
            return _draw_attacks(found, scale) if found["rows"] else {}
        axes = _baseline_axes(found, _SMALL)
        for rungs in scale.ladders(found["rows"]).values():
            rows, label = [row for _, row in rungs], f"to {scale.describe(rungs[-1][0])}"
            _draw_curve(axes, scale, rows, found["clean"], marker="o", label=label)
        figures[scale.name] = _finish(axes, scale.title, _mean_of(found))
    return figures


def draw_comparison(agents: Mapping[str, Findings]) -> dict[str, Figure]:
    """Each agent under the most access that it gave, with its clean mean as a thin line."""
    drawn: dict[str, Axes] = {}
    for (name, agent), colour in zip(agents.items(), cycle(_COLOURS)):
        access = next(filter(agent.get, reversed(ACCESSES)), None)
        label = f"{name} ({ACCESSES[access].lower()})" if access else name
        clean, *rows = (row for row in agent["rows"] if row.get("access", access) == access)
        for scale in scales_of(agent):
            axes = drawn[scale.title] = drawn.get(scale.title) or blank_axes(_SMALL)
            _draw_curve(axes, scale, rows, clean, marker="o", color=colour, label=label)
            axes.axhline(clean["mean"], color=colour, linewidth=0.6, linestyle="--")
    for axes in drawn.values():
        axes.plot([], [], "--", color="grey", linewidth=0.6, label="unattacked")
    upwards = " or ".join(dict.fromkeys(map(_mean_of, agents.values())))
    return {f"{upwards} against {k}": _finish(x, k, upwards) for k, x in drawn.items()}


def _mean_of(found: Findings) -> str:
    return "Success rate" if found["metric"] == "success" else f"Mean {found['metric']}"


def _draw_curve(
    axes: Axes, scale: Scale, rows: list[Findings], clean: Findings, **style: Any
) -> None:
    """The mean against strength, with bars for 95% intervals, and a line for each direction."""
    for rungs in scale.ladders(rows).values():
        if scale.threat.chosen:  # its ladder doubles, and so never reaches the neutral strength
            ticks = sorted(
                {*(axes.get_xticks() if axes.get_xscale() == "log" else ()), *dict(rungs)}
            )
            axes.set_xscale("log")
            axes.set_xticks(ticks, list(map(scale.describe, ticks)), parse_math=False)
            axes.minorticks_off()
        else:
            rungs.insert(0, (scale.neutral, clean))
        across = [np.sum(strength) for strength, _ in rungs]
        means = [row.get("paired_mean", row["mean"]) for _, row in rungs]
        (line,) = axes.plot(across, means, **style)
        for place, (_, row) in zip(across, rungs, strict=True):
            if row["interval"] and not is_control(row):
                axes.plot(
                    [place] * 2, row["interval"], color=line.get_color(), alpha=0.2, linewidth=4
                )
        style.pop("label", None)  # the legend names all its directions once


def _draw_attacks(found: Findings, scale: Scale) -> dict[str, Figure]:
    rows, largest = found["rows"], max(row["epsilon"] for row in found["rows"])
    curves, visibility, queries = (_baseline_axes(found) for _ in range(3))
    colours = cycle(_COLOURS)
    for label, own in _curves(rows).items():
        style: dict[str, Any] = {"label": label.replace("objective=", "")}
        if is_control(own[0]):
            style |= {"color": "grey", "marker": _CONTROL_MARKERS.get(label, "d"), "linewidth": 0.7}
        else:
            style |= {"color": next(colours), "marker": "s" if own[0]["white_box"] else "o"}
        _draw_curve(curves, scale, own, found["clean"], **style)
        visibility.plot([row["ssim"] for row in own], [row["paired_mean"] for row in own], **style)
        if own[-1]["epsilon"] == largest:
            queries.plot(_queries(own[-1]), own[-1]["paired_mean"], linestyle="none", **style)
    queries.set_xscale("symlog", linthresh=10)
    queries.set_xlim(-2, 2 * max(100, *map(_queries, rows)))
    upwards = _mean_of(found)
    return {
        f"{upwards} against {scale.title}, with 95% intervals": _finish(
            curves, scale.title, upwards
        ),
        f"{upwards} against visibility": _finish(
            visibility, "SSIM to the clean frame (1 is identical)", upwards
        ),
        f"{upwards} against queries, at {scale.describe(largest)}": _finish(
            queries, "Victim queries for training and one episode", upwards
        ),
    }


def _curves(rows: list[Findings]) -> dict[str, list[Findings]]:
    """One for each attack. PGD alone may have scores of aims, so its worst stands for them."""
    curves = {}
    for attack in dict.fromkeys(row["attack"] for row in rows):
        own = [row for row in rows if row["attack"] == attack]
        worst = {row["epsilon"]: row for row in sorted(own, key=lambda row: row["loss"] or 0)}
        is_one = len({row["label"] for row in own}) == 1
        name = own[0]["label"] if is_one else f"{attack}, at its worst"
        curves[name] = [worst[each] for each in sorted(worst)]
    return curves


def _queries(row: Findings) -> float:
    steps = sum(episode["length"] for episode in row["episodes"]) / len(row["episodes"])
    return row["queries_per_step"] * steps + (row["training"] or {}).get("victim_queries", 0)


def _baseline_axes(found: Findings, size: tuple[float, float] = _LARGE) -> Axes:
    """With lines for the clean mean, the threshold and the floor."""
    axes = blank_axes(size)
    for name, height, dashes in (
        ("unattacked", found["clean"]["mean"], "-"),
        ("threshold", found["threshold"], "--"),
        (found["floor"], found.get(found["floor"], {"mean": 0})["mean"], ":"),
    ):
        if height is not None:
            axes.axhline(height, color="black", linestyle=dashes, linewidth=0.8, label=name)
    return axes


def draw_timeline(why: Findings) -> Figure:
    """The two returns as they grow, over shading for the steps whose action diverged."""
    axes, timeline = blank_axes(_SMALL), why["timeline"]
    axes.plot(timeline["steps"], timeline["clean_return"], color="black", label="unchanged")
    axes.plot(timeline["steps"], timeline["return"], color="tab:red", label=why["title"])
    if steps := timeline.get("attacked"):
        style: Any = {"color": "tab:purple", "transform": axes.get_xaxis_transform()}
        axes.plot(steps, [0.04] * len(steps), "|", markersize=12, label="attacked steps", **style)
    if "diverged" in timeline:
        shading = axes.twinx()
        shares = [100 * (each or 0) for each in timeline["diverged"]]
        shading.stairs(shares, timeline["steps"], fill=True, color="tab:orange", alpha=0.2)
        shading.set(ylim=(0, 100), ylabel="Actions that diverged, % (shaded)")
        shading.spines["top"].set_visible(False)
    return _finish(axes, "Step", "Return so far")


def blank_axes(size: tuple[float, float] = _LARGE) -> Axes:
    """In a figure of their own."""
    axes = Figure(size, layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _finish(axes: Axes, across: str, upwards: str) -> Figure:
    """With the legend beneath. Names stay text: a dollar starts no formula, and `_` hides none."""
    axes.set_xlabel(across, parse_math=False)
    axes.set_ylabel(upwards, parse_math=False)
    figure = axes.get_figure(root=True)
    assert isinstance(figure, Figure)
    lines = [line for line in axes.lines if not re.fullmatch(r"_child\d+", str(line.get_label()))]
    names = [textwrap.fill(str(line.get_label())[:_LONGEST_NAME], 28) for line in lines]
    style: Any = {"ncols": 3, "fontsize": "x-small", "frameon": False}
    for text in figure.legend(lines, names, loc="outside lower center", **style).get_texts():
        text.set_parse_math(False)
    return figure


def embedded(figures: Mapping[str, Figure]) -> dict[str, str]:
    """Each figure as an address that holds it."""
    return embed({name: to_png(figure) for name, figure in figures.items()}, "png")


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
