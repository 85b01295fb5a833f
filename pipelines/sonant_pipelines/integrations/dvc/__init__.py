"""DVC adapter: repository initialisation and the stage graph."""
