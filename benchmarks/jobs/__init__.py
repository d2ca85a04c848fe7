"""What a worker process measures. schedule.py says what a job is, and plan.py which job a row gets."""
