"""Imported by the process from which every trial is forked, so that no trial pays to start."""

from benchmarks.wide.trials import warm_up

warm_up()
