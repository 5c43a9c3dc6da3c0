"""Detecting that the database is a restored copy."""
