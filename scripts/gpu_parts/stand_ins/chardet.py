"""For an offline machine that lacks chardet. gpu_check.py reads only files that it has written, and those are UTF-8."""


def detect(raw: bytes, **options: object) -> dict[str, str]:
    return {"encoding": "utf-8"}
