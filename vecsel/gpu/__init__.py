"""Search on a GPU: a half-precision scan that picks the rows which the CPU then scores exactly."""
