"""From the search's winner to the plan that the user sees, or from its failure to a refusal."""

from dataclasses import replace
from typing import Any

from loratune.errors import InputError
from loratune.model.spec import ModelSpec
from loratune.plan import advice
from loratune.plan.footprints import FOOTPRINTS
from loratune.plan.inputs import DataShape
from loratune.plan.plan import Plan
from loratune.plan.search import Candidate, Ranking, Search
from loratune.plan.work import Problem
from loratune.system.hardware import Hardware

_REASONS = {
    "ddp": "The whole model fits on each device, so each trains a replica.",
    "single": "The whole model fits on one device.",
    "fsdp": "The frozen layers are sharded over the devices, which all compute at once.",
    "device_map": "Each device holds a range of layers, and micro-batches overlap.",
    "offload": "Layers that do not fit are fetched twice a step, from RAM or disk.",
}


def _reason(problem: Problem, chosen: Candidate, hardware: Hardware) -> str:
    sentences = [_REASONS[chosen.plan.strategy]]
    if chosen.work.cards > 1:
        sentences.append(f"The layers are dealt out in turn to {chosen.work.cards} cards, which compute at once.")
    idle = advice.idle_cards(problem, chosen, hardware)
    if idle:
        sentences.append(idle)
    return " ".join(sentences)


def _refusal(problem: Problem, ranking: Ranking, hardware: Hardware) -> InputError:
    if not ranking.too_large:
        return InputError(f"No placement can be exact: {'; '.join(ranking.rejected.values())}. Write `strategy: auto`.")

    def fits_with(key: str, value: Any) -> bool:
        data = problem.data.cut(int(value)) if key == "max_length" else problem.data
        if key == "max_new_tokens":
            data = data.with_shorter_replies(int(value))
        try:
            spec = replace(problem.spec, config=problem.spec.config.replace(**{key: value}))
            return Search(spec, data, hardware).anything_fits()
        except InputError:
            return False

    plans = [FOOTPRINTS[strategy](problem, work) for strategy, work in ranking.too_large.items()]
    closest = max(plans, key=lambda plan: plan.spare_bytes)
    return InputError(advice.refusal(problem, closest, ranking.rejected, fits_with))


def make_plan(spec: ModelSpec, data: DataShape, hardware: Hardware) -> Plan:
    """The plan that fits and is estimated fastest. If none fits, the error names the keys that would help."""
    if data.rollouts and spec.config.strategy == "fsdp":
        raise InputError(
            "GRPO does not run under `strategy: fsdp`, which would gather every layer for each sampled token. "
            "Write `strategy: ddp`, or for a model that does not fit one device `device_map` or `offload`."
        )
    search = Search(spec, data, hardware)
    problem = search.problem
    ranking = search.run()
    best = ranking.best
    if best is None:
        raise _refusal(problem, ranking, hardware)

    return replace(
        best.plan,
        dtype=spec.dtype,
        quantization=spec.quantization,
        compiled=advice.worth_compiling(problem, best),
        reason=_reason(problem, best, hardware),
        rejected=ranking.rejected | problem.devices.excluded,
        notes=advice.notes(problem, best),
        warnings=advice.hardware_warnings(hardware)
        + advice.transfer_warnings(problem, best)
        + advice.checkpoint_warnings(problem, best.plan),
        estimated_step_seconds=best.seconds,
        estimated_run_seconds=best.seconds * data.total_steps or None,
    )
