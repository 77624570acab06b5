import csv
import re
import subprocess
import sys

from tests.engine.support import ROOT


def test_the_extraction_job_runs_from_start_to_end(tmp_path):
    script = ROOT / "examples" / "extract_a_table.py"
    run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    records = list(csv.DictReader(run.stdout.splitlines()))
    doubtful = list(csv.DictReader((tmp_path / "to_review.csv").read_text().splitlines()))
    assert sorted(record["id"] for record in records + doubtful) == ["r1", "r2", "r3"]
    assert records and all(record["reason"] for record in doubtful)
    with script.with_name("reviews.csv").open() as file:
        reviews = {row["id"]: row["review"] for row in csv.DictReader(file)}
    for record in records:
        start, end = int(record["product_start"]), int(record["product_end"])
        assert reviews[record["id"]][start:end] == record["product"]
    cached, total = map(int, re.search(r"(\d+) of (\d+) prompt tokens", run.stderr).groups())
    assert cached > total / 3
