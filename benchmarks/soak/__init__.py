"""A long run of mixed requests against `vllm serve`, which fails on any error and on memory growth."""
