"""5,000 mixed calls to a tiny pair and to plain SGLang, whose replies must be the same.

Run from the checkout: python -m benchmarks.differential [CASES [SEED]] [--head]. A case is one
call, or a few that belong together. With --head an EAGLE head drafts, and no drafter. It exits with
1 at a difference that plain SGLang does not show itself.
"""

import argparse
import sys
import tempfile
import time

from tests.differential.mix import CASES_A_STAGE, run_mix
from tests.differential.servers import both_servers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=int, nargs="?", default=5000)
    parser.add_argument("seed", type=int, nargs="?", default=1)
    parser.add_argument("--head", action="store_true")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        both_servers(folder, head=options.head) as (ours, plain),
    ):
        started = time.monotonic()
        outcome = run_mix(ours, plain, -(-options.cases // CASES_A_STAGE), options.seed)
        accepted = ours.status().totals.sources["head" if options.head else "model"].accepted
    print(*outcome.differences, sep="\n")
    print(
        f"{outcome.calls.total()} calls to {len(outcome.calls)} routes in "
        f"{time.monotonic() - started:.0f} s; {accepted} drafts accepted; "
        f"{len(outcome.differences)} differences; "
        f"{outcome.unsteady} cases in which plain SGLang differed from itself"
    )
    sys.exit(0 if accepted and not outcome.differences else 1)


if __name__ == "__main__":
    main()
