"""The scikit-learn estimators: thin layers over a model and the driver."""
