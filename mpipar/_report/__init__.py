"""Plans and profiles as text and HTML."""
