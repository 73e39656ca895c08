"""A worker's costs from the figures of its model and its device, for hardware that has not been profiled."""
