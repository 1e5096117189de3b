"""What the check runs in child processes. A job is a function that takes a `job.Job`."""
