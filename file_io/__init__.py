"""Users' files to symbols and back."""
