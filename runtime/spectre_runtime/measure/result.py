"""What every result says about the deployment and the prompts behind it."""

from typing import Any, Self

import msgspec

from spectre_runtime.measure.dataset import Dataset
from spectre_runtime.telemetry.snapshot import Device, Snapshot

RESULT_SCHEMA = 1


class Result(msgspec.Struct, kw_only=True):
    schema: int = RESULT_SCHEMA
    complete: bool = False
    time: float
    target: str
    drafters: list[str | None]
    setup_key: str | None
    devices: list[Device]
    dataset: str
    notes: list[str] = []  # anything that makes a figure less trustworthy

    @classmethod
    def about(cls, snapshot: Snapshot, dataset: Dataset, **fields: Any) -> Self:
        return cls(
            time=snapshot.time,
            target=snapshot.target.model,
            drafters=[drafter.model for drafter in snapshot.drafters],
            setup_key=snapshot.setup_key,
            devices=snapshot.devices,
            dataset=dataset.name,
            **fields,
        )
