"""The engine: one supervised training loop, run for every member of a population."""
