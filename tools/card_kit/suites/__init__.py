"""What a worker can run. Each module has a `serve(job)`, which lists its cases and runs those that it is handed."""
