"""The memory that Python and the native runner share. Every field is a 64-bit word."""

from enum import IntEnum

from faltung.system.caches import CACHE_LINE

LINE_WORDS = CACHE_LINE // 8
STACK_SCRATCH = 28 << 10  # with the kernels' own frames, under 32 KiB of stack a thread
TASK_LIMIT = 1 << 31  # a share is one word: back * TASK_LIMIT + front


class ProgramField(IntEnum):
    THREADS = 0
    STEP_COUNT = 1
    STEPS = 2  # one StepField record after another


class StepField(IntEnum):
    """Tasks are numbered through the whole program, so a late thread cannot mistake its step."""

    KERNEL = 0
    ARGUMENTS = 1  # words from this record to the kernel's arguments
    FIRST_TASK = 2
    END_TASK = 3
    SCRATCH_START = 4  # bytes into the workspace
    SCRATCH_BYTES = 5  # for each thread; 0 means the stack
    THREADS = 6
    OPERANDS = 7  # words into the call's table of addresses, where this step's begin


class JobField(IntEnum):
    """One call of a program. It outlives a pause."""

    PROGRAM = 0
    OPERANDS = 1
    DEADLINE = 2
    THREAD_NUMBER = 3  # OpenMP's omp_get_thread_num
    THREADS = 4  # the program's, within the team's limit
    STEP = LINE_WORDS
    PAUSED = LINE_WORDS + 1
    TASKS_DONE = 2 * LINE_WORDS
    SHARES = 3 * LINE_WORDS  # a line for each thread: the tasks of its share that are left


class WorkerField(IntEnum):
    """One thread's view of the current step."""

    JOB = 0
    STEP = 1
    THREAD = 2
    VICTIM = 3  # how many shares, its own first, it has found empty
    CLAIMED = 4
    OPERANDS = 5
    SCRATCH = 6


class TeamField(IntEnum):
    BUSY = 0
    OPENMP_PARALLEL = 1  # what starts OpenMP's team, or 0 for our own workers
    OPENMP_THREAD_NUMBER = 2
    LIMIT = 3  # the address of the most threads that may work on a job
    JOB = LINE_WORDS
    INSIDE = 2 * LINE_WORDS
    STARTED = 2 * LINE_WORDS + 1
    SEATS = 3 * LINE_WORDS  # a SeatField record for each thread


class SeatField(IntEnum):
    """Where one of our own workers waits. Each has its own, so a job wakes only its threads."""

    CALLS = 0  # how many jobs have asked for it
    ASLEEP = 1
    CONDITION = 2
    MUTEX = LINE_WORDS
    END = 2 * LINE_WORDS
