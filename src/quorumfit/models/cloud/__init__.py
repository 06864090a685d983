"""Robust PCA and covariance. A covariance is the case in which every axis is a component."""
