"""Audits' reports side by side, as Markdown: `python tables.py REPORT_FOLDER ...`."""

import json
import sys
from pathlib import Path

reports = [json.loads(Path(folder, "report.json").read_text()) for folder in sys.argv[1:]]
columns = [
    {
        "none": each["clean"],
        **{row["attack"]: row for row in each["rows"]},
        "random": each["random"],
    }
    for each in reports
]
print("| Attack |", " | ".join(each["env"] for each in reports), "|")
print("|---" * (1 + len(reports)) + "|")
for attack in dict.fromkeys(name for column in columns for name in column):
    cells = []
    for row in (column.get(attack) for column in columns):
        cell = f"{row['mean']:.1f} ± {row['std']:.1f}" if row else "not run"
        cells.append(f"{cell}, FID {row['fid']['value']:.1f}" if row and row.get("fid") else cell)
    print(f"| `{attack}` |", " | ".join(cells), "|")
