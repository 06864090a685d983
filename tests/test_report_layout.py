"""The report as a browser lays it out."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import quorumfit as qf
from quorumfit.report import write_report

MEASURE = """<script>
const hidden = [...document.querySelectorAll(".table")].map(t => t.scrollWidth - t.clientWidth);
document.title = hidden.join(" ");
</script>"""


def test_long_names_push_no_column_out_of_view(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    table, page = qf.datasets.sensor_fleet(4, 100).table, tmp_path / "report.html"
    answers = ["agrees with all of it, and says so at length " * 3, "x" * 150, "no"]
    table = table.assign(answer=np.resize(answers, len(table)), station="y" * 90 + table.station)
    model = qf.RobustRegression().fit(table, "power", shards="station")
    write_report(model, page, table, shards="station")
    # The page itself forbids scripts.
    open_page = re.sub("<meta http-equiv[^>]*>", "", page.read_text(encoding="utf-8"))
    page.write_text(open_page + MEASURE, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking dump-dom"
    flags += " disable-component-update disable-sync window-size=1040,800"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    shown = subprocess.run([*command, page.as_uri()], capture_output=True, check=True, timeout=60)
    assert re.search(rb"<title>(.*?)</title>", shown.stdout)[1] == b"0 0 0 0"
