"""Run by a launcher: many cases in one process group. Each rank writes what it measured beside the runs.

A case is a run's config keys. With the further key "hang_seconds", rank 0's `on_step` outlasts that limit in step 1,
which is no hang, and then rank 1 gets stuck in step 2. The key "plan" has changes to make to the run's plan.
With "failing_rank", that rank cannot sample its share of an evaluation that `on_step` asks for.
"""

import gc
import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from loratune import FineTuner, RunError
from loratune.operations import training
from loratune.placement.fsdp import FSDP
from loratune.train import evaluation, rollouts
from loratune.train.loop import Loop
from tests.launch.faults import faulty_train_job
from tests.steering import edit_plans


@contextmanager
def measuring():
    seen = {}
    load = FSDP.load
    run = Loop.run

    def spied_load(self, model, weights):
        load(self, model, weights)
        frozen = [parameter for name, parameter in model.named_parameters() if "frozen_" in name]
        held = sum(parameter.to_local().nbytes for parameter in frozen)
        seen["dtypes"] = sorted({str(parameter.dtype) for parameter in frozen})
        seen["share"] = held / sum(block.nbytes for block in (*model.outer_blocks, *model.layer_blocks))

    def spied_run(self):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            result = run(self)
        seen["large_reductions"] = sum(call.args[0].numel() > 100 for call in reduce.call_args_list)
        return result

    with (
        mock.patch.object(FSDP, "load", spied_load),
        mock.patch.object(Loop, "run", spied_run),
        mock.patch.object(dist, "_broadcast_coalesced", wraps=dist._broadcast_coalesced) as broadcast,
    ):
        yield seen
    seen["broadcasts"] = broadcast.call_count


def run_case(keys):
    with measuring() as seen, pytest.MonkeyPatch.context() as patches:
        edit_plans(patches, **keys.pop("plan", {}))
        tuner = FineTuner(**keys)
        tuner.train()
        if "eval_dataset" in keys:
            seen["eval_loss"] = tuner.evaluate()["eval_loss"]
    Path(f"{keys['output_dir']}.rank{os.environ['RANK']}").write_text(json.dumps(seen))


def hang(hang_seconds, **keys):
    os.environ["LORATUNE_HANG_SECONDS"] = str(hang_seconds)
    os.environ["FAULT"] = json.dumps(["stuck", 2])
    with mock.patch.object(training, "train_job", faulty_train_job):
        FineTuner(**keys).train(on_step=lambda line: time.sleep(1.5 * hang_seconds))


def fail_in_on_step(failing_rank, **keys):
    sample_groups = evaluation.sample_groups

    def failing(*arguments):
        with mock.patch.object(rollouts, "complete", side_effect=RunError("this rank's own error")):
            return sample_groups(*arguments)

    def evaluate(line):
        with pytest.raises(RunError, match="this rank's own error"):
            tuner.evaluate(keys["dataset"])

    tuner = FineTuner(**keys)
    fails = int(os.environ["RANK"]) == failing_rank
    with mock.patch.object(evaluation, "sample_groups", failing if fails else sample_groups):
        tuner.train(on_step=evaluate)


if __name__ == "__main__":
    for case in json.loads(Path(sys.argv[1]).read_text()):
        gc.freeze()  # each run collects garbage, and would visit every library's objects
        if "hang_seconds" in case:
            hang(**case)
        elif "failing_rank" in case:
            fail_in_on_step(**case)
        else:
            run_case(case)
    gc.unfreeze()  # or Triton reports its objects as leaked
