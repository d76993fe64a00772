"""A few replies before and after tuning, for the report."""

from loratune.data import Examples, load_tokenizer
from loratune.generate.predictions import predict
from loratune.placement.placed import PlacedModel
from loratune.plan import Plan
from loratune.runs.history import Sample
from loratune.system.terminal import log
from loratune.train.batches import wanted_sequences
from loratune.train.job import Job

_SAMPLE_TOKENS = 48
# Replies that the user did not ask for get this share of the training's time, and at least these seconds.
_TIME_SHARE = 0.05
LEAST_SECONDS = 10.0


def choose_samples(wanted: int | str, plan: Plan, examples: Examples) -> list[int]:
    """Which examples' replies the report shows. `wanted` is the key `sample_replies`."""
    if not examples.is_chat:
        return []
    if isinstance(wanted, int):
        return wanted_sequences(examples)[:wanted]
    return [] if plan.reads_disk_every_step else wanted_sequences(examples)[:2]


def sample_replies(job: Job, model: PlacedModel, training_seconds: float) -> list[Sample]:
    """A reply that its limit of tokens or of time cut short ends in an ellipsis."""
    config = job.spec.config
    examples = job.evaluation or job.examples
    if not job.samples or examples is None:
        return []
    seconds = max(LEAST_SECONDS, _TIME_SHARE * training_seconds) if config.sample_replies == "auto" else None
    try:
        predictions = predict(model, load_tokenizer(config), examples, job.samples, _SAMPLE_TOKENS, True, seconds)
    except Exception as error:  # the run is saved already, and must not fail over its report
        log.warning(f"The report has no sample replies, since generating failed: {error}")
        return []
    return [Sample(each.prompt, each.expected or "", str(each.base), str(each.tuned)) for each in predictions]
