"""What runs where requests arrive: in the API server, or in the process that holds `vllm.LLM`."""
