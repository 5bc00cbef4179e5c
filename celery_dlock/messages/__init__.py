"""What a task's message says, on its way in and on its way out."""
