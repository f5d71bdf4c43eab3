"""Readers for the examples' data: knowledge graphs, treebanks and pronouncing dictionaries."""
