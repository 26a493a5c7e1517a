"""The pictures of the README and of docs/edits.md.

python docs_pictures.py loop BEFORE AFTER loop.png     from two reports
python docs_pictures.py edits OUT edits.jpg            from `adversarial-gym edit`
"""

import io
import json
import sys
from pathlib import Path

from PIL import Image, ImageDraw

import adversarial_gym as ag
from adversarial_gym.auditing.reporting.charts import draw_timeline, to_png

HEIGHT, TITLE = 400, 36


def loop(before, after):
    report = ag.load_report(before)
    why = report.findings["why"][0]
    (curves,) = ag.compare({"original": report, "hardened": after})._charts().values()
    files = {
        "Audit: it breaks": to_png(draw_timeline(why)),
        "See where it mattered": report._pictures[f"why {why['title']}"],
        "Harden, and compare": to_png(curves),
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
