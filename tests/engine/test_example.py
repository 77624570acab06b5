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
    assert [(record["id"], record["error"]) for record in records] == [
        (name, "") for name in ("r1", "r2", "r3")
    ]
    assert {record["sentiment"] for record in records} <= {"positive", "negative"}
    assert "kettle" in records[0]["product"].lower()
    cached, total = map(int, re.search(r"(\d+) of (\d+) prompt tokens", run.stderr).groups())
    assert cached > total / 3
