"""Packs the user's code into archives that are named by their content."""
