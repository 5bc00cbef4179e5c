"""Runs the real locking code through seeded schedules of faults. See docs/simulator.md."""
