"""What embedding workers run: the model, and the queue that batches its inputs."""
