"""Holding and waiting, on any store. To this layer a task is only a name in a label or an event."""
