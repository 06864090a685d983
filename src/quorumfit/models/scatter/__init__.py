"""Location and scatter: the one model behind PCA and covariance."""
