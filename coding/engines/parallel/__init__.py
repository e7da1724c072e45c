"""The coder `parallel_ans` for autoregressive networks, on the CPU or on a device."""
