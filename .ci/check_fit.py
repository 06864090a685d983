"""Goes from a dirty file to a fit, a saved model and predictions, with the installed command."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

rng = np.random.default_rng(0)
rows = pd.DataFrame(rng.normal(size=(20_000, 2)), columns=["a", "b"])
truth = 1 + 2 * rows.a - 3 * rows.b
rows["y"] = truth + rng.normal(scale=0.1, size=len(rows))
rows.loc[::5, "y"] += 50
rows.to_csv("rows.csv", index=False)

command = "quorumfit regress rows.csv --target y --json --save model.qf --flagged flagged.csv"
fit = json.loads(subprocess.check_output(command.split()))
assert_allclose([fit["intercept"], *fit["coefficients"].values()], [1, 2, -3], atol=0.01)
assert 4_000 <= len(pd.read_csv("flagged.csv")) <= 4_050

subprocess.check_call(["quorumfit", "predict", "model.qf", "rows.csv", "--output", "new.csv"])
assert_allclose(pd.read_csv("new.csv").prediction, truth, atol=0.02)

covariance = json.loads(subprocess.check_output(["quorumfit", "covariance", "rows.csv", "--json"]))
assert_allclose(covariance["location"], [0, 0, 1], atol=0.15)

# Only a file like this one needs the libraries that detect an encoding and a dialect.
labels = rows.assign(y=np.where(truth + rng.logistic(size=len(rows)) > 0, "élevé", "bas"))
labels.to_csv("labels.csv", index=False, sep=";", decimal=",", encoding="cp1252")
command = "quorumfit classify labels.csv --target y --json"
fit = json.loads(subprocess.check_output(command.split()))
assert fit["classes"] == ["bas", "élevé"]
assert_allclose([fit["intercept"], *fit["coefficients"].values()], [1, 2, -3], atol=0.2)

command = "quorumfit regress rows.csv --target y --report report.html"
subprocess.check_output(command.split())
assert "<svg" in Path("report.html").read_text(encoding="utf-8")
