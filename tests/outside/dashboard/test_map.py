"""The cluster's page: what each GPU is doing, and what is wrong."""

import re
from concurrent.futures import ThreadPoolExecutor

from cluster import Cluster, set_gpus, stand_in_driver, until
from pages import POLICY, SERVER, SLEEP, expect_gpus, expect_to_fit_a_phone, go, link_of, photograph, region
from playwright.sync_api import expect
from pretend_nodes import PretendNodes


def test_a_squeeze_is_watched_and_a_hold_is_explained(visit):
    with Cluster("--simulate", "nodes=10,gpus=8", policy=POLICY) as cluster:
        cluster.neap("serve llama-70b --user bob -g 4 --min-gpu 8 --max-gpu 64", *SERVER)
        cluster.neap("serve embedder --user carol -g 2 --min-gpu 2 --max-gpu 8", *SERVER)
        page = visit(link_of(cluster, "alice"))
        expect_gpus(page, minimum=10, surplus=62, free=8)
        assert "token" not in page.url
        expect(page.get_by_text("simulated", exact=True)).to_be_visible()
        llama = page.get_by_role("region", name="llama-70b")
        expect(llama).to_contain_text("16 replicas on 64 GPUs, 16 ready")

        cluster.neap(f"submit --user alice --name pretrain -N 3 -g 8 {SLEEP}")
        expect_gpus(page, guaranteed=24, minimum=10, surplus=46, free=0)
        cluster.neap(f"submit --user carol --name lr-sweep -g 2 --array 1-40%6 --preemptible {SLEEP}")
        expect_gpus(page, guaranteed=24, preemptible=12, minimum=10, surplus=34)
        replicas = until(lambda: (count := cluster.job(1)["replicas"]) <= 10 and count, "the squeeze")
        expect(llama.get_by_role("img")).to_have_attribute("aria-label", re.compile(rf"16, .*\b{replicas}$"))

        cluster.neap(f"submit --user alice --name fine-tune -g 4 {SLEEP}")
        cluster.neap(f"submit --user alice --name evaluate -g 1 --after 3 {SLEEP}")
        waiting = page.get_by_role("region", name="Waiting")
        expect(waiting).to_contain_text("max_gpus is 24, 24 are in use, this job needs 4")
        expect(waiting).to_contain_text("it waits for job 3 to succeed")
        expect(waiting).to_contain_text("6 running, 34 waiting; the next element is held")
        photograph(page, "cluster")
        expect_to_fit_a_phone(page, "cluster")

        waiting.get_by_role("row", name="fine-tune").get_by_role("link").click()
        expect(page.get_by_role("region", name="Job")).to_contain_text("To clear it")
        page.get_by_role("link", name="Limits").click()
        expect(page.get_by_role("row", name="alice")).to_contain_text("24 of 24")
        expect(page.get_by_role("region", name="Banks")).to_contain_text("24 of 48")
        photograph(page, "limits")
        page.get_by_role("link", name="Models").click()
        page.get_by_role("link", name="llama-70b").click()
        expect(page.get_by_role("region", name="History")).to_contain_text("by job 3")
        photograph(page, "model")


def test_the_keyboard_alone_reaches_a_job_and_cancels_it_in_the_dark(cluster, visit):
    cluster.neap(f"submit -g 1 {SLEEP}")
    cluster.neap(f"submit -g 3 --name wanted {SLEEP}")
    page = visit(cluster.neap("dashboard"), color_scheme="dark")
    page.on("dialog", lambda dialog: dialog.accept())
    expect_gpus(page, guaranteed=4)

    def tab_to(selector):
        until(lambda: page.keyboard.press("Tab") or page.locator(f"{selector}:focus").count(), selector)

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    assert background() == "rgb(17, 20, 24)"
    photograph(page, "dark")
    tab_to("#theme")
    page.keyboard.press("Enter")
    assert background() == "rgb(244, 245, 247)"
    tab_to(".gpu")
    page.keyboard.press("ArrowRight")
    # The keyboard focus survives a change to the map.
    cluster.neap("cancel 1")
    expect_gpus(page, guaranteed=3)
    expect(page.locator(".pointed")).to_have_text("sim-1 GPU 1: guaranteed, job 2")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("wanted")
    tab_to("button.danger")
    page.keyboard.press("Enter")
    cluster.expect(2, state="cancelled")


def test_a_thousand_nodes_and_ten_thousand_jobs_fit_the_page(cluster, visit):
    with PretendNodes(cluster, 998, {7: "foreign", 8: "lost"}):
        page = visit(cluster.neap("dashboard"), hurry=False)
        expect(page.get_by_role("heading", name="7,992 GPUs on 1,000 nodes")).to_be_visible()
        cluster.neap("drain sim-1")
        cluster.neap("drain sim-2")
        cluster.neap(f"submit -N 600 -g 8 --name giant {SLEEP}")
        cluster.neap(f"submit -g 8 --user alice --name sweep --array 1-9000 {SLEEP}")
        job = {"command": ["true"], "gpus": 1, "user": "alice"}

        def submit(numbers):
            with cluster.api() as api:
                for number in numbers:
                    api.post(f"{cluster.url}/v1/jobs", json={**job, "name": f"one-{number}"}).raise_for_status()

        list(ThreadPoolExecutor(32).map(submit, [range(start, 999, 32) for start in range(32)]))
        expect(page.get_by_role("link", name="9,996 held, 4 starting")).to_be_visible()
        expect_gpus(page, guaranteed=4824, foreign=1, unhealthy=1, unavailable=8)
        photograph(page, "large")
        page.get_by_label("Find a node").fill("node-997")
        expect(page.locator(".map .gpu")).to_have_count(8)

        page.get_by_role("link", name="Jobs", exact=True).click()
        expect(page.locator("tbody tr")).to_have_count(50)
        photograph(page, "jobs")
        page.get_by_role("button", name="Next").click()
        expect(page.get_by_text("page 2")).to_be_visible()
        page.get_by_label("Search").fill("one-998")
        expect(page.locator("tbody tr")).to_have_count(1)
        expect(page.locator("tbody")).to_contain_text("max_gpus is 24")


def test_among_a_hundred_nodes_those_in_trouble_are_found_by_state(hasty, visit):
    job = hasty.neap(f"submit -g 2 {SLEEP}")
    [node] = hasty.expect(job, state="running")["nodes"]
    with PretendNodes(hasty, 98, {7: "foreign", 8: "lost"}, every=0.5), hasty.frozen(node):
        page = visit(hasty.neap("dashboard"))
        expect(page.get_by_role("heading", name="on 100 nodes")).to_be_visible()
        hasty.neap("drain node-20")
        hasty.neap("drain node-21:3")
        nodes = page.get_by_role("combobox", name="Nodes")
        counts = ["all (100)", "in trouble (5)", "silent (1)", "unfit (0)", "drained (2)", "with an unhealthy GPU (1)"]
        expect(nodes.locator("option")).to_have_text(
            [*counts, "with a foreign process (1)", "reserved (0)", "well (95)"]
        )
        expect(page.get_by_role("row", name="node-7")).to_contain_text("GPU 0 is foreign: a process outside neap")
        expect(page.get_by_role("row", name="node-21")).to_contain_text("GPU 3 is drained")
        photograph(page, "trouble")
        expect_to_fit_a_phone(page, "trouble")

        nodes.select_option("silent")
        page.reload()
        expect(page.locator(".map .name")).to_have_text([f"{node} (silent)"])
        expect_gpus(page, guaranteed=0, unavailable=4)
        row = page.get_by_role("row", name=node)
        expect(row).to_contain_text(re.compile(r"its agent has not reported for \d+s"))
        expect(row.get_by_role("link")).to_have_text(f"job {job}")
    expect(page.get_by_role("row", name=node)).to_have_count(0)
    hasty.neap(f"cancel {job}")


def test_a_gpu_fault_and_a_drain_are_explained_and_the_old_attempt_is_marked(tmp_path, visit):
    health = tmp_path / "health"
    with Cluster(environment=stand_in_driver(tmp_path, "GPU-a\nGPU-b")) as cluster:
        cluster.neap("submit -g 1 --name unlucky -- sh -c", "echo on $NEAP_GPU_UUIDS; exec sleep 600")
        [node] = cluster.expect(1, state="running")["nodes"]
        page = visit(cluster.neap("dashboard"))
        expect_gpus(page, guaranteed=1, free=1)
        set_gpus(tmp_path, "GPU-a ecc=2\nGPU-b")
        fault = "faulty: 2 uncorrectable ECC errors"
        expect(page.get_by_role("row", name=node)).to_contain_text(f"GPU 0 is {fault}")
        page.locator(".map .unhealthy").hover()
        expect(page.locator(".pointed")).to_contain_text(fault)

        cluster.expect(1, state="running", attempt=2)
        go(page, "#/jobs")
        expect(page.get_by_role("row", name="unlucky")).to_contain_text(re.compile("earlier: .*ECC"))
        go(page, "#/jobs/1")
        expect(region(page, "Job").locator("dt:text('Earlier') + dd")).to_contain_text("ECC")
        expect(page.locator("pre")).to_have_text("on GPU-b")
        page.get_by_role("combobox", name="Task").select_option(label="rank 0, attempt 1")
        expect(region(page, "Output")).to_contain_text("This attempt is over")
        photograph(page, "requeued")

        health.write_text("#!/bin/sh\necho '<b>a fan</b> has stopped'; exit 1")
        health.chmod(0o755)
        cluster.restart_with(node, f"health = '{health}'")
        go(page, "#/")
        expect(page.get_by_role("row", name=node)).to_contain_text(re.compile("drained: .*<b>a fan</b> has stopped"))
        photograph(page, "fault")
