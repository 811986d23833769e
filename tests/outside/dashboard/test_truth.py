"""A page never passes off what is old or unknown as current."""

import re
from datetime import UTC, datetime, timedelta

from installed import Installed
from pages import SERVER, expect_gpus, go, photograph, region
from playwright.sync_api import expect


def test_a_stopped_coordinator_is_reported_and_is_no_script_error(cluster, visit):
    cluster.neap("submit -g 1 -- sh -c", "echo last words; exec sleep 600")
    overview, job = visit(cluster.neap("dashboard")), visit(cluster.neap("dashboard"))
    expect_gpus(overview, guaranteed=1)
    job.locator(".map .gpu.guaranteed").click()
    expect(job.get_by_role("region", name="Output")).to_contain_text("last words")
    cluster.up.terminate()
    cluster.up.wait()
    for page in overview, job:
        expect(page.get_by_text("This page is not up to date: the coordinator does not answer")).to_be_visible()


def test_a_frozen_coordinator_is_soon_reported_wherever_the_page_is_scrolled(cluster, visit):
    cluster.neap("submit -- sh -c", "seq 100; exec sleep 600")
    page = visit(cluster.neap("dashboard"), hurry=False)
    page.set_viewport_size({"width": 1280, "height": 400})
    go(page, "#/jobs/1")
    expect(page.locator("pre")).to_contain_text("100")
    region(page, "Tasks").scroll_into_view_if_needed()
    banner = page.locator("#trouble")
    with cluster.frozen("coordinator"):
        # It takes 3 to 4 s. A request's own time limit is 25 s.
        expect(banner).to_be_in_viewport(timeout=15_000)
        expect(banner).to_contain_text("the coordinator does not answer")
        assert page.evaluate("scrollY") > 100


def test_ages_and_charts_follow_the_coordinators_clock_and_the_axis_comes_down(cluster, visit):
    cluster.neap("serve model -g 4 --max-gpu 400", *SERVER)
    page = visit(cluster.neap("dashboard"))
    page.clock.set_system_time(datetime.now(UTC) + timedelta(hours=5))
    page.reload()
    axis = page.locator(".chart text")
    expect(axis).to_have_text(["0", "50", "100"])
    cluster.neap("scale model --max-gpu 8")
    expect(axis).to_have_text(["0", "1", "2"])
    soon = r"^(\dm )?\d+s"
    expect(page.locator("figcaption")).to_have_text(re.compile(f"{soon} ago"))
    go(page, "#/jobs/1")
    expect(page.locator("dt:text('Run time') + dd")).to_have_text(re.compile(soon))

    def add_old_peak(route):
        job = route.fetch().json()
        start = job["sizes"][0]["at_ms"] - 2 * 86_400_000
        old = [{"at_ms": start + at, "min": 1, "max": 90, "replicas": count} for at, count in enumerate([90, 4])]
        route.fulfill(json={**job, "sizes": old + job["sizes"]})

    page.route("**/v1/jobs/1", add_old_peak)
    expect(axis).to_have_text(["0", "2", "4"])
    page.unroute_all(behavior="ignoreErrors")


def test_over_tls_a_standby_leads_to_the_leader_and_a_takeover_keeps_the_login(tmp_path_factory, visit):
    with Installed(tmp_path_factory.mktemp("tls")) as site:
        first, second = site.urls
        token = site.neap("token create --user alice")
        site.url = f"{second},{first}"
        link = site.neap("dashboard", token=token)
        assert link.startswith(f"{first}/#token=")

        # The browser does not know the cluster's authority.
        page = visit(link.replace(first, second), also=[first], ignore_https_errors=True)
        expect(page.locator("#who")).to_have_text("alice")
        page.get_by_role("link", name="Limits").click()
        onward = page.get_by_role("link", name=f"Go on at {first}")
        expect(onward).to_have_attribute("href", re.compile("limits"))
        photograph(page, "standby")
        standby = visit(f"{second}/#/limits", beside=page)
        onward.click()
        expect(region(page, "Banks")).to_be_visible()
        assert page.url == f"{first}/#/limits"

        site.first.kill()
        expect(page.locator("#trouble")).to_contain_text("the coordinator does not answer")
        expect(region(standby, "Banks")).to_be_visible()
        expect(standby.locator("#trouble")).to_be_hidden()
        expect(standby.locator("#who")).to_have_text("alice")
