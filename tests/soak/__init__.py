"""Real workers under a seeded schedule of faults, and a checker of what they did."""
