"""The public calls. They pick an adapter and join what is below."""
