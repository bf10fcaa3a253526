"""The token cache: `Dataset.map` tokenises the data once, and each launch maps its Arrow file."""
