"""A project directory: its params, layout, recipes, locks, fingerprints and upgrades."""
