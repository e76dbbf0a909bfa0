"""Cases run in a child process, so that a crash or a hang is reported like any other failure."""

import multiprocessing
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress


def supervise(work, seed, numbers, seconds, flags=""):
    """Print each failure and a summary, and return the number of failures.

    `work(seed, numbers, deadline, results)` sends each case's kind and features as it passes.
    """
    deadline, counts = time.time() + seconds, defaultdict(Counter)
    done = failures = 0
    while numbers[done:] and time.time() < deadline:
        results, sender = multiprocessing.Pipe(duplex=False)
        arguments = seed, numbers[done:], deadline, sender
        child = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
        child.start()
        sender.close()
        with suppress(EOFError):
            while True:
                kind, *features = results.recv()
                counts[kind].update(["", *features])
                done += 1
        child.join()
        if child.exitcode:
            how = signal.Signals(-child.exitcode).name if child.exitcode < 0 else "an exception"
            number = numbers.start + done
            replay = f'make soak SOAK="--seed {seed} --first {number} --cases 1{flags}"'
            print(f"Case {number} ended in {how}. To replay it: {replay}", flush=True)
            done, failures = done + 1, failures + 1
    for kind, features in counts.items():
        total = features.pop("")
        print(f"{total} {kind}:", ", ".join(f"{n} {name}" for name, n in sorted(features.items())))
    print(f"Seed {seed}: {done} cases from {numbers.start} on, of which {failures} failed")
    return failures
