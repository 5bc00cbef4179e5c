"""celery-dlock beside its peers. `make bench` runs this; docs/benchmarks.md has the method."""
