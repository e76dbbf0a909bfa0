"""The memory that Python and the native runner share. Every field is a 64-bit word."""

from enum import IntEnum

from faltung.problem.options import MAX_THREADS
from faltung.system.caches import CACHE_LINE

LINE_WORDS = CACHE_LINE // 8
STACK_SCRATCH = 28 << 10  # with the kernels' own frames, under 32 KiB of stack a thread
TASK_LIMIT = 1 << 31  # a share is one word: back * TASK_LIMIT + front
WORD_BITS = 64
BITMAP_WORDS = MAX_THREADS // WORD_BITS  # a bit for each thread
MAX_GROUPS = 32  # of cores that share an L3 cache


class ProgramField(IntEnum):
    THREADS = 0
    STEP_COUNT = 1
    STEPS = 2  # one StepField record after another


class StepField(IntEnum):
    """Tasks are numbered through the whole program, with a gap before each step's.

    So a share shows to which step it belongs, even when it is empty.
    """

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
    CORES = 2
    THREAD_NUMBER = 3  # OpenMP's omp_get_thread_num, or 0
    THREADS = 4  # that may take part until the next pause
    WORK = 5  # the function that each runs, since a worker may have started in a draft
    STEP = LINE_WORDS
    PAUSED = LINE_WORDS + 1
    WANTED = 2 * LINE_WORDS  # the program's threads, within the limit
    NEXT_REVIEW = 2 * LINE_WORDS + 1
    DEADLINE = 2 * LINE_WORDS + 2  # for the return to Python
    TASKS_DONE = 3 * LINE_WORDS  # of this step
    EMPTIED = 3 * LINE_WORDS + 1  # a bitmap of its shares
    NEIGHBOURS = 4 * LINE_WORDS + BITMAP_WORDS  # for each group of cores, a bitmap of its threads
    CREW = NEIGHBOURS + MAX_GROUPS * BITMAP_WORDS  # each thread's seat
    SHARES = CREW + MAX_THREADS  # a line for each: its tasks that are left


class WorkerField(IntEnum):
    """One thread's view of the current step."""

    JOB = 0
    STEP = 1
    THREAD = 2
    NEIGHBOURS = 3  # the address of its group's bitmap
    HOME = 4  # the first of its own shares
    OWNED = 5
    PASSED = 6  # how many shares, from there on, it is done with
    CLAIMED = 7
    OPERANDS = 8
    SCRATCH = 9


class TeamField(IntEnum):
    """Whose threads a call runs on."""

    CORES = 0
    OPENMP_PARALLEL = 1  # what starts OpenMP's team, or 0 for our own workers
    OPENMP_THREAD_NUMBER = 2


class CoresField(IntEnum):
    """What all jobs of a process share."""

    COUNT = 0
    LIMIT = 1  # the address of the most threads that may work at once
    WORKERS = 2  # how many seats are ready
    STARTED = 3
    GROUPS = 4
    CURRENT_CPU = 5  # a function. It and the next two count only if there are several groups.
    GROUP_OF_CPU = 6  # the address of a table
    CPUS = 7  # its length
    DEMAND = LINE_WORDS  # the threads that running jobs want
    HIRED = LINE_WORDS + 1  # a bitmap of the workers
    SEATS = 2 * LINE_WORDS + BITMAP_WORDS  # a SeatField record for each worker


class SeatField(IntEnum):
    """Where one of our own workers waits. Each has its own, so a job wakes only its threads."""

    JOB = 0  # that it is invited to. The worker accepts, or the caller withdraws, by replacing it.
    THREAD = 1  # its number there
    ASLEEP = 2
    CONDITION = LINE_WORDS
    MUTEX = 2 * LINE_WORDS
    END = 3 * LINE_WORDS
