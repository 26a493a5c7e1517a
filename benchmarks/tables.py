"""Audits' reports side by side, as Markdown: `python tables.py REPORT_FOLDER ...`."""

import json
import sys
from pathlib import Path
from statistics import mean, stdev

reports = [json.loads(Path(folder, "report.json").read_text()) for folder in sys.argv[1:]]
ends = [each["settings"]["seed"] + each["work"]["first_look"] for each in reports]
columns = [
    {
        "none": each["clean"],
        **{row["label"]: row for row in each["rows"]},
        "random": each["random"],
    }
    for each in reports
]
print("| Attack |", " | ".join(each["env"] for each in reports), "|")
print("|---" * (1 + len(reports)) + "|")
for attack in dict.fromkeys(name for column in columns for name in column):
    cells = []
    for row, end in zip((column.get(attack) for column in columns), ends, strict=True):
        # Later episodes were added to confirm one attack, and the others did not play them.
        returns = [each["return"] for each in row["episodes"] if each["seed"] < end] if row else []
        cell = f"{mean(returns):.1f} ± {stdev(returns):.1f}" if row else "not run"
        cells.append(f"{cell}, FID {row['fid']['value']:.1f}" if row and row.get("fid") else cell)
    print(f"| `{attack}` |", " | ".join(cells), "|")
