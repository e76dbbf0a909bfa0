"""Planning with AMX on any CPU."""

from faltung.algorithms.arithmetic import FORMS
from faltung.jit.target import host_target
from faltung.planner import trials
from faltung.planner.offers import Offers


def turn_on():
    """For the whole process, before its first plan. The unit is emulated if the CPU has none."""
    if not (host := host_target()).has_matrix_unit:
        vars(host).update(emulates_matrix=True, has_matrix_unit=True)


def prefer_special_forms():
    """For the whole process. The cost model seldom picks them for the small layers of tests."""
    usual = Offers.best

    def best(offers):
        special = (choice for choice in offers.likely() if choice.schedule.form)
        return next(special, None) or usual(offers)

    Offers.best = best


def skip_trials():
    """A trial is timed, so its verdict would depend on the load."""
    trials.verdicts.update(dict.fromkeys(FORMS, trials.TRUSTED))
