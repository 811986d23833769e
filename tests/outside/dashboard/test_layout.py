"""What every page has in common."""

from pages import SERVER, SLEEP, expect_to_fit_a_phone, go, link_of, region
from playwright.sync_api import expect


def test_each_page_has_a_title_and_fits_long_names_on_a_phone(cluster, visit):
    name, user = "m" * 63, "u" * 63
    cluster.neap(f"serve {name} -g 1 --user {user}", *SERVER)
    cluster.neap(f"submit --name {'W' * 63} --user {user} --begin +1h {SLEEP}")
    page = visit(link_of(cluster, user))
    job = f"{'W' * 63} (job 2, held)"
    for address, title in (
        ("", "Cluster"),
        ("jobs", "Jobs"),
        ("jobs/2", job),
        ("models", "Models"),
        ("limits", "Limits"),
        ("waste", "Waste"),
    ):
        go(page, f"#/{address}")
        expect(page).to_have_title(f"{title} · neap")
        expect(page.locator("main")).to_contain_text(user)
        expect_to_fit_a_phone(page, f"long-{address.replace('/', '-') or 'cluster'}")


def test_a_wrong_address_gives_a_browser_a_page_and_a_program_json(cluster, visit):
    page = visit(f"{cluster.url}/")
    for path in "jobs/1", "dashboard/", "dashboard/index.htm":
        assert page.goto(f"{cluster.url}/{path}").status == 404
        expect(page.get_by_role("heading")).to_have_text("There is no page at this address")
    page.get_by_role("link", name="Open the dashboard").click()
    expect(region(page, "Log in")).to_be_visible()
    with cluster.api() as api:
        assert api.get(f"{cluster.url}/jobs/1").json()["code"] == "no-such-route"
