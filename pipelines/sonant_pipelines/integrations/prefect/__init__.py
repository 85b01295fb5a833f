"""Prefect adapter: the scheduled deployment."""
