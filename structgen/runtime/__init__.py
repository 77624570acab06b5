"""The running of requests, for every host: a guide for each, and workers for what is slow."""
