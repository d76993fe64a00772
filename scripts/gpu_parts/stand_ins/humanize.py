"""For an offline machine that lacks humanize, with which the plan words a run's length."""

from datetime import timedelta


def precisedelta(seconds: float, **options: object) -> str:
    return str(timedelta(seconds=seconds))
