"""How a prefork worker's main process looks after the holds of its children."""
