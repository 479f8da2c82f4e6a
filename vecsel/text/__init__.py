"""From text to passages, and from passages to vectors."""
