"""`spectre ps`"""

from spectre_cli.deployment.connect import JsonOption, UnusedKeyOption
from spectre_cli.reports.printing import print_json


def ps(api_key: UnusedKeyOption = None, as_json: JsonOption = False) -> None:
    """List your targets and drafters on this machine, and those that they are linked to."""
    from spectre_cli.reports.fleet import show_fleet
    from spectre_runtime.deploy.fleet.survey import list_fleet

    members = list_fleet()
    if as_json:
        print_json(members)
    else:
        show_fleet(members)
