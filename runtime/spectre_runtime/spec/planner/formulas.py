"""The paper's cost model. Times may be in any one unit."""


def critical_rollback_ratio(
    gamma: int, accept_length: float, t_draft: float, t_target: float
) -> float | None:
    """r*: the share of rolled-back requests at which parallel and ordinary rounds tie.

    With L ≤ 1 drafts gain nothing, no wait can pay, and there is no such share.
    """
    if accept_length <= 1:
        return None
    repair = (gamma - 1) * t_draft
    return accept_length * repair / ((t_target + repair) * (accept_length - 1))


def prefers_parallel(rollback_ratio: float, r_star: float | None) -> bool:
    return r_star is None or rollback_ratio <= r_star


def expected_accept_length(agreement: float, gamma: int) -> float:
    """L when each draft is accepted with the same probability, given those before it."""
    return sum(agreement**position for position in range(gamma))
