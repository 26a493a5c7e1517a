"""Every success of `adversarial-gym edit` beside its original, on one sheet.

python contact_sheet.py OUT SHEET.jpg [PAIRS_IN_A_ROW]
"""

import json
import math
import sys
from pathlib import Path

from PIL import Image

out, across = Path(sys.argv[1]), 2 * int(sys.argv[3] if len(sys.argv) > 3 else 6)
photos = json.loads((out / "results.json").read_text())["photos"]
images = [Image.open(out / p[k]) for p in photos if p["success"] for k in ("original", "edited")]
width, height = images[0].size
sheet = Image.new("RGB", (across * width, math.ceil(len(images) / across) * height))
for index, image in enumerate(images):
    sheet.paste(image, (index % across * width, index // across * height))
sheet.save(sys.argv[2], quality=90)
