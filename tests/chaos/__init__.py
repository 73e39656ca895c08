"""`make chaos`: mixed requests against a real `kvbaton serve`, while its parts are killed, paused and cut off."""
