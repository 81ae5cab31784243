"""What computing and communicating cost."""
