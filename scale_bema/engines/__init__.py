"""One folder for each training engine. Only that folder imports the engine."""
