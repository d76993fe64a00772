"""Which shortcuts are exact for an architecture."""

from loratune.model.blueprint import Blueprint, Shortcuts


def check_architecture(blueprint: Blueprint) -> tuple[Shortcuts, list[str]]:
    return Shortcuts(), []
