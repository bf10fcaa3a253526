"""What only the trainer needs from an engine: its settings, its model and its step."""
