"""What the dashboard's tests share."""

from cluster import SOURCE
from playwright.sync_api import expect

POLICY = """
[[bank]]
name = "vision"
gpu_quota = 48
[[association]]
user = "alice"
bank = "vision"
max_gpus = 24
"""
SLEEP = "-- sleep 600"
SERVER = ["--", "sh", "-c", "exec python3 -S -m http.server -b 127.0.0.1 $PORT"]


def link_of(cluster, user):
    return cluster.neap("dashboard", token=cluster.neap(f"token create --user {user}"))


def go(page, address):
    page.evaluate("address => location.hash = address", address)


def open_job(page, reference):
    page.get_by_label("Open a job").fill(reference)
    page.keyboard.press("Enter")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def photograph(page, name):
    page.screenshot(path=SOURCE / f"target/screenshots/{name}.png", full_page=True)


def expect_to_fit_a_phone(page, name):
    page.set_viewport_size({"width": 390, "height": 800})
    photograph(page, f"{name}-phone")
    assert page.evaluate("document.documentElement.scrollWidth") == 390, name
    page.set_viewport_size({"width": 1280, "height": 800})


def expect_gpus(page, **counts):
    for kind, count in counts.items():
        expect(page.locator(f".map .gpu.{kind}")).to_have_count(count)
