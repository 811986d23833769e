"""Idle jobs, what jobs used, budgets and reservations."""

import re

from cluster import Cluster, set_gpus, stand_in_driver, until
from pages import SLEEP, expect_to_fit_a_phone, go, photograph, region
from playwright.sync_api import expect

POLICY = """
demote_idle_after = "4s"
[[bank]]
name = "vision"
members = ["alice", "bob"]
monthly_gpu_hours = 500
[[association]]
user = "alice"
bank = "vision"
total_gpu_hours = 0.0005
"""


def test_waste_budgets_and_reservations_are_shown(tmp_path, visit):
    driver, pid = stand_in_driver(tmp_path, "GPU-a\nGPU-b"), tmp_path / "pid"
    with Cluster(policy=POLICY, environment=driver) as cluster:
        cluster.restart_with("coordinator", "idle_after = '1s'")
        until(lambda: cluster.attempt("jobs").returncode == 0, "the new coordinator")
        cluster.neap(f"submit -g 1 -c 1 --user alice --name notebook {SLEEP}")
        cluster.neap("submit -g 1 -c 1 --user bob --name train -- sh -c", f"echo $$ >{pid}; exec sleep 600")
        [node] = cluster.expect(2, state="running")["nodes"]
        set_gpus(tmp_path, f"GPU-a\nGPU-b compute={until(lambda: pid.exists() and pid.read_text(), 'a pid')}")
        cluster.neap(f"reservations set paper --nodes {node} --user alice --until +2d --reason", "<b>camera-ready</b>")

        page = visit(cluster.neap("dashboard"))
        expect(region(page, "Reservations")).to_contain_text("for alice<b>camera-ready</b>In the way: job 2")
        expect(page.locator(".map .name")).to_have_text(f"{node} (reserved)")
        photograph(page, "reservations")
        expect_to_fit_a_phone(page, "reservations")

        page.get_by_role("link", name="Waste").click()
        expect(region(page, "Idle jobs").locator("tbody tr")).to_have_text([re.compile("notebook.*demoted")])
        expect(region(page, "GPU-hours").locator("tbody tr").first).to_contain_text(re.compile("alice.*100%"))
        photograph(page, "waste")
        expect_to_fit_a_phone(page, "waste")
        page.get_by_role("combobox", name="By").select_option("bank")
        expect(region(page, "GPU-hours").locator("tbody tr")).to_have_text([re.compile("vision")])

        region(page, "Idle jobs").get_by_role("link").click()
        expect(region(page, "Job")).to_contain_text("preemptible until it works again")
        go(page, "#/jobs/2")
        expect(region(page, "What it used")).to_contain_text("GPU memoryat most 1 GiB")
        expect(region(page, "What it used").get_by_role("img")).to_have_count(4)
        photograph(page, "used")
        expect_to_fit_a_phone(page, "used")

        page.get_by_role("link", name="Limits").click()
        expect(region(page, "Budgets").get_by_role("row", name="alice in vision")).to_contain_text("spent")
        expect(region(page, "Budgets").get_by_role("row", name="the bank vision")).to_contain_text(" of 500until")
        photograph(page, "budgets")
        expect_to_fit_a_phone(page, "budgets")
