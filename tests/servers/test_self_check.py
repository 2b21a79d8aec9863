"""The check of verification at start-up."""

from tests.servers.harness import command


def test_a_start_stops_when_verification_is_wrong(tiny_target):
    flags = [
        "--target",
        tiny_target,
        "--draft-endpoint",
        "ipc:///nonexistent/drafter",
        "--device",
        "cpu",
    ]
    with command("up", *flags, probe=["misplace"]) as broken:
        assert broken.process.wait(300) == 1
        assert "disagrees with ordinary decoding on the spectre_cpu" in " ".join(
            broken.errors.split()
        )
        assert "--attention-backend" in broken.errors
