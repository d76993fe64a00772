"""A pure function from config, model shape, data lengths and hardware to a Plan, or a refusal. Reads no weights."""

from loratune.plan.devices import choose_precision, for_one_process, select_devices
from loratune.plan.inputs import DataShape
from loratune.plan.plan import Plan
from loratune.plan.planner import make_plan

__all__ = ["DataShape", "Plan", "choose_precision", "for_one_process", "make_plan", "select_devices"]
