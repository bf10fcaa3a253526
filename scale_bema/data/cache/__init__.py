"""The token cache: data is tokenised once, by many processes, and then memory-mapped."""
