"""What a worker process measures. compare's workers.py says what a job is, and plan.py which job a row gets."""
