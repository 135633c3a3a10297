"""What a worker can run. Each module's `serve(job, line)` lists its cases, and runs those that it is handed."""
