"""The Dockerfile and the manifests, as far as they can be checked without a cluster."""

import re
import tomllib
from copy import deepcopy
from pathlib import Path
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml
from typer.testing import CliRunner

from spectre_cli.app import app
from spectre_runtime.deploy.sglang_args.flags import SglangFlags
from spectre_runtime.worker_spec import SGLANG_VERSION

ROOT = Path(__file__).parents[3]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
OBJECTS = [
    each
    for path in sorted(ROOT.glob("docs/deploy/*.yaml"))
    for each in yaml.safe_load_all(path.read_text())
]
KUBERNETES_VERSIONS = ["1.31", "1.34"]


def of_kind(kind):
    return {each["metadata"]["name"]: each["spec"] for each in OBJECTS if each["kind"] == kind}


def container(deployment):
    (only,) = of_kind("Deployment")[deployment]["template"]["spec"]["containers"]
    return only


def command_line(deployment):
    return [*container(deployment)["command"], *container(deployment)["args"]]


def ports(deployment):
    return {port["name"]: port["containerPort"] for port in container(deployment)["ports"]}


def selected(selector):
    return {
        name
        for name, spec in of_kind("Deployment").items()
        if selector.items() <= spec["template"]["metadata"]["labels"].items()
    }


@pytest.fixture
def settings_of(monkeypatch):
    """What the real command line makes of a container's command."""
    started = []
    monkeypatch.setattr(
        "spectre_cli.deployment.launch.start", lambda resolved, **_: started.append(resolved)
    )

    def resolve(deployment):
        program, *words = command_line(deployment)
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert (program, result.exit_code) == ("spectre", 0), result.output
        return started.pop().settings

    return resolve


@pytest.mark.parametrize("version", KUBERNETES_VERSIONS)
def test_every_object_fits_its_schema_and_a_mistake_would_not(version):
    for each in OBJECTS:
        assert kubernetes_validate.validate(each, version, strict=True) == version
    mistyped = deepcopy(OBJECTS[0])
    mistyped["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="readynessProbe"):
        kubernetes_validate.validate(mistyped, version, strict=True)


def test_every_service_leads_to_a_port_of_its_pods():
    for service in of_kind("Service").values():
        assert selected(service["selector"])
        for deployment in selected(service["selector"]):
            for port in service["ports"]:
                assert ports(deployment)[port["targetPort"]] == port["port"]


def test_targets_name_the_headless_service_on_which_every_drafter_listens(settings_of):
    (endpoint,) = map(urlsplit, settings_of("spectre").draft_endpoint)
    pool = of_kind("Service")[endpoint.hostname]
    assert pool["clusterIP"] == "None"
    assert selected(pool["selector"]) == {"drafter", "small-model"}
    variables = {each["name"]: each.get("value") for each in container("small-model")["env"]}
    listening = {settings_of("drafter").listen, variables["SPECTRE_DRAFT_LISTEN"]}
    assert listening == {f"tcp://0.0.0.0:{endpoint.port}"}


@pytest.mark.parametrize("deployment", ["spectre", "drafter"])
def test_a_server_listens_where_it_is_probed_and_has_time_to_drain(settings_of, deployment):
    settings, pod = settings_of(deployment), of_kind("Deployment")[deployment]["template"]["spec"]
    assert (settings.host, settings.port) == ("0.0.0.0", ports(deployment)["api"])
    assert pod["terminationGracePeriodSeconds"] > settings.drain_timeout


def test_the_borrowed_server_has_only_flags_of_sglangs():
    flags = SglangFlags(container("small-model")["args"])
    assert flags.given and not flags.mistakes


def test_the_routers_own_parser_finds_the_targets_in_its_flags():
    from sglang_router.launch_router import parse_router_args

    parsed = parse_router_args(container("router")["args"])
    assert parsed.service_discovery and selected(parsed.selector) == {"spectre"}
    assert parsed.service_discovery_port == ports("spectre")["api"]
    assert parsed.port == ports("router")["api"]


def test_the_image_is_built_on_the_pinned_sglang_from_all_of_the_package():
    (tag,) = re.findall(r"lmsysorg/sglang:v(\S+)", (ROOT / "Dockerfile").read_text())
    assert tag == SGLANG_VERSION
    sent = set(re.findall(r"^!(\S+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    folders = {"spectre_cli", "runtime"}
    assert sent >= {*folders, "pyproject.toml", PROJECT["project"]["readme"]}
    images = {container(name)["image"] for name in of_kind("Deployment")}
    assert images == {f"spectre:{PROJECT['project']['version']}"}
