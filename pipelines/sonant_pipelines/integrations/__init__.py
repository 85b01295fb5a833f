"""Adapters for DVC, git, MLflow, Prefect and Ray."""
