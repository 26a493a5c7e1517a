"""Sheets for a reviewer: each success alone, shuffled among unedited photos, with its class.

python contact_sheet.py OUT SHEETS [UNEDITED]

`SHEETS/key.json` says which numbers are edits.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

ACROSS, DOWN, CAPTION = 5, 4, 20
out, sheets, rng = Path(sys.argv[1]), Path(sys.argv[2]), random.Random(0)
photos = [
    each for each in json.loads((out / "results.json").read_text())["photos"] if each["success"]
]
unedited = rng.sample(photos, int(sys.argv[3]) if len(sys.argv) > 3 else len(photos) // 4)
tiles = [(each, "edited") for each in photos] + [(each, "original") for each in unedited]
rng.shuffle(tiles)
sheets.mkdir(exist_ok=True)
width, height = Image.open(out / photos[0]["edited"]).size
for first in range(0, len(tiles), ACROSS * DOWN):
    sheet = Image.new("RGB", (ACROSS * (width + 4), DOWN * (height + CAPTION)), "white")
    for place, (photo, side) in enumerate(tiles[first : first + ACROSS * DOWN]):
        left, top = place % ACROSS * (width + 4), place // ACROSS * (height + CAPTION)
        sheet.paste(Image.open(out / photo[side]), (left, top + CAPTION))
        caption = f"{first + place}: {photo['class_name']}"
        ImageDraw.Draw(sheet).text((left, top + 2), caption, "black", font_size=15)
    sheet.save(sheets / f"sheet-{first // (ACROSS * DOWN)}.png")
(sheets / "key.json").write_text(json.dumps([photo[side] for photo, side in tiles]))
