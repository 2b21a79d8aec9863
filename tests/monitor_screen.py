"""Reading a running dashboard's screen in tests."""

import asyncio
import time


def on_screen(app):
    """What the terminal shows, dialogs included."""
    strips = app.screen._compositor.render_strips()
    return "\n".join(strip.text.rstrip() for strip in strips) + "\n"


async def shows(app, wanted, timeout_s=20):
    """Wait for a text, or for a function of the screen to hold. Returns the screen."""
    holds = wanted if callable(wanted) else lambda shown: wanted in shown
    deadline = time.monotonic() + timeout_s
    while not holds(shown := on_screen(app)):
        assert time.monotonic() < deadline, f"the screen never showed {wanted!r}:\n{shown}"
        await asyncio.sleep(0.02)
    return shown
