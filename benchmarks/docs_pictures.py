"""The pictures of the README and of docs/edits.md.

python docs_pictures.py loop REPORT STUDENT loop.png   from an audit, and a hardened victim's proof
python docs_pictures.py edits OUT edits.jpg            from `adversarial-gym edit`
"""

import io
import json
import sys
from pathlib import Path

from PIL import Image, ImageDraw

import adversarial_gym as ag
from adversarial_gym.reporting.charts import blank_axes, draw_timeline, to_png

HEIGHT, TITLE = 400, 36


def loop(before, student):
    report = ag.load_report(before)
    why = report.findings["why"][0]
    axes, rows = blank_axes((4.6, 3.4)), ag.load_victim(student).proof.rows
    for offset, who, colour in ((-0.2, "original", "tab:red"), (0.2, "student", "tab:blue")):
        means = [row[who]["mean"] for row in rows]
        bars = axes.bar([offset, 1 + offset], means, 0.4, color=colour, label=who)
        axes.bar_label(bars, fmt="%.3g", label_type="center", color="white")
    axes.set_xticks([0, 1], [row["condition"] for row in rows])
    axes.set_ylabel("Mean return")
    axes.legend(loc="lower left", frameon=False)
    files = {
        "Audit: it breaks": to_png(draw_timeline(why)),
        "See where it mattered": report._pictures[f"why {why['title']}"],
        "Harden it": to_png(axes.figure),
    }
    panels = []
    for title, file in files.items():
        image = Image.open(io.BytesIO(file)).convert("RGB")
        if image.width > 2 * image.height:  # the last of its moments
            image = image.crop((image.width * 2 // 3, 0, image.width, image.height))
        panel = Image.new(
            "RGB", (image.width * HEIGHT // image.height + 30, HEIGHT + TITLE), "white"
        )
        panel.paste(image.resize((panel.width - 30, HEIGHT), Image.Resampling.LANCZOS), (15, TITLE))
        ImageDraw.Draw(panel).text((15, 4), title, "black", font_size=24)
        panels.append(panel)
    return panels


def edits(out):
    photos = json.loads(Path(out, "results.json").read_text())["photos"]
    return [
        Image.open(Path(out, p[k])) for p in photos if p["success"] for k in ("original", "edited")
    ]


if __name__ == "__main__":
    parts, left = {"loop": loop, "edits": edits}[sys.argv[1]](*sys.argv[2:-1]), 0
    sheet = Image.new("RGB", (sum(part.width for part in parts), parts[0].height))
    for part in parts:
        sheet.paste(part, (left, 0))
        left += part.width
    sheet.save(sys.argv[-1], quality=90)
