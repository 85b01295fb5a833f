"""Sonant's pipeline: stages, params, recipes, the CLI, and adapters for DVC, MLflow, Prefect and Ray."""
