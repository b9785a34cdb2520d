"""Writes the data of the guides in docs/guides into the current folder."""

import datetime
import json
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

SPELLINGS = ["{day} {month} {year}", "{month} {day}, {year}", "{weekday}, {day} {short} {year}", "{short} {day} {year}"]


def date_row(date: datetime.date) -> str:
    parts = {"day": date.day, "month": f"{date:%B}", "short": f"{date:%b}", "weekday": f"{date:%A}", "year": date.year}
    return json.dumps({"input": "ISO date: " + random.choice(SPELLINGS).format(**parts), "target": date.isoformat()})


def write_split(name: str, extension: str, rows: list[str], held_out: int) -> None:
    for suffix, part in (("", rows[held_out:]), ("-held-out", rows[:held_out])):
        Path(f"{name}{suffix}.{extension}").write_text("\n".join(part) + "\n", encoding="utf-8")


random.seed(0)
days = random.sample(range(120 * 365), 3200)
write_split("dates", "jsonl", [date_row(datetime.date(1920, 1, 1) + datetime.timedelta(day)) for day in days], 200)

# English prose that every Python installation has: the paragraphs of its language reference.
paragraphs = {" ".join(part.split()) for topic in topics.values() for part in re.split(r"\n\s*\n", topic)}
prose = sorted(paragraph for paragraph in paragraphs if len(paragraph) > 120 and "--" not in paragraph)
random.shuffle(prose)
write_split("prose", "txt", prose, 60)
