"""What supervising Triton and supervising the gateway share: child processes, signals, ports and watched files."""
