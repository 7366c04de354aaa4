"""The layers that int8 makes faster, by the target's costs."""

from .._int8.plan import Plan
from .._model.float_model import FloatModel
from .._targets.target import TARGETS, Target
from .forms import Choice, Form, Forms
from .planner import Planner
from .work import WorkModel

# A smaller lead could be the estimate's error, and break the promise to be no slower than float.
LEAD_OVER_FLOAT = 1.03


def least_work(model: FloatModel, plan: Plan, target: Target) -> Plan:
    """The plan without the int8 layers that are slower than float. Their noise plays no part."""
    forms = Forms({x.name: x for x in model.weighted}, plan, {}, may_change=False)
    # Sizes play none either, since a table would store a float layer's weights in as few bytes.
    allowed = {name: [Form.INT8, Form.FLOAT32] for name in forms.layers if name in plan.names}
    work = WorkModel(model, forms, target.planned_for)
    best = Planner(forms, allowed, {}, work, price_of_size=0).cheapest()
    gains = is_faster(model, forms, best, target, LEAD_OVER_FLOAT)
    slower = (name for name, form in best.items() if not (gains and form.is_int8))
    return plan.with_float(slower_on(target), *slower)


def slower_on(target: Target) -> str:
    names = " and ".join(x.name for x in target.planned_for)
    return f"int8 would be no faster on {names}, by our estimate"


def is_faster(model: FloatModel, forms: Forms, choice: Choice, target: Target, lead: float) -> bool:
    """Whether the choice has this lead over float, on each target that counts."""
    targets = *target.planned_for, *(TARGETS[name] for name in target.must_gain_on)
    return all(WorkModel(model, forms, [x]).total(choice) * lead <= 1 for x in targets)
