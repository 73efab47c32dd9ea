"""Results to rank."""

from clustertool import TrialState
from clustertool.model.plan import Metric
from clustertool.model.space import Value
from clustertool.results.trial_result import TrialResult

ACCURACY = Metric("acc", "maximize")


def result(trial, state="succeeded", params=None, **metrics):
    setting = {name: Value(str(value), value) for name, value in (params or {}).items()}
    return TrialResult(
        trial=trial, setting=setting, state=TrialState(state), attempts=1, node="n", metrics=metrics
    )
