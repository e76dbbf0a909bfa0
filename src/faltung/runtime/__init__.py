"""Running a program on a team of threads. It needs addresses of machine code, but no compiler."""
