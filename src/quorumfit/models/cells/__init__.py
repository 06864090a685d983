"""The model of wrong cells."""
