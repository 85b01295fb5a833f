"""The Prefect flow, its steps, and model promotion."""
