"""Runtime support: devices, threads, processes, files and the terminal."""
