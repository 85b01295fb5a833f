"""Labels, datasets, batch sampling and collation."""
