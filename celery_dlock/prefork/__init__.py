"""How a prefork worker's main process supervises the holds of its children."""
