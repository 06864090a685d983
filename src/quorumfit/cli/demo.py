"""`quorumfit demo`: a generated sensor fleet, fitted beside least squares and the truth."""

import numpy as np
import pandas as pd

import quorumfit as qf
from quorumfit.cli.terminal import print_shards, print_table, say, showing_progress
from quorumfit.datasets import sensor_fleet


def run_demo(seed: int) -> None:
    fleet = sensor_fleet(seed=seed)
    table, features = fleet.table, list(fleet.truth)[1:]
    say("A fleet of pumps reports its power draw, and we want to know what drives it.", "bold")
    say(f"{len(table):,} rows from {table.station.nunique()} stations. Among them:")
    say(f"  {fleet.faults['spike'].mean():.0%} have a spike in the power reading,")
    say(f"  {fleet.faults['code'].mean():.0%} have 9999 typed in for a missing temperature,")
    say(f"  and {fleet.broken_station} reports its flow in gallons, not litres.")

    with showing_progress():
        model = qf.RobustRegression().fit(table[features], table.power, shards=table.station)
    design = np.column_stack([np.ones(len(table)), table[features]])
    fits = pd.DataFrame(
        {
            "truth": pd.Series(fleet.truth),
            "quorumfit": np.append(model.intercept_, model.coef_),
            "least squares": np.linalg.lstsq(design, table.power, rcond=None)[0],
        }
    )
    print_table(fits.map("{:.3f}".format))

    print_shards(model.shards_)
    bad = np.any(list(fleet.faults.values()), axis=0)
    caught, wronged = model.outlier_mask_[bad].mean(), model.outlier_mask_[~bad].mean()
    say(f"Flagged {caught:.1%} of the bad rows, and {wronged:.2%} of the good ones.")
    say("\nNow your own file: quorumfit regress FILE --target COLUMN")
