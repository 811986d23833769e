"""Changing a job."""

from pages import link_of, photograph
from playwright.sync_api import expect


def test_an_owner_scales_pauses_and_cancels_and_another_user_is_refused(cluster, visit):
    cluster.neap("serve model --user alice --max-gpu 4 --", "sh", "-c", "echo private words; exec sleep 600")
    owner, other = visit(link_of(cluster, "alice")), visit(link_of(cluster, "bob"))
    for page in owner, other:
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("link", name="model", exact=True).click()
    expect(owner.get_by_role("region", name="Output")).to_contain_text("private words")
    expect(other.get_by_role("region", name="Output")).to_contain_text("job 1 is alice's")
    expect(other.get_by_role("button", name="Cancel job")).to_have_count(0)
    # The page only hides the button. It is the coordinator that refuses.
    other.locator("button.danger").dispatch_event("click")
    expect(other.get_by_text("Could not cancel it: job 1 is alice's")).to_be_visible()
    assert "private" not in other.content() and cluster.job(1)["state"] == "running"
    photograph(other, "refused")

    owner.get_by_label("Maximum replicas").fill("99999999999")
    expect(owner.locator("input:invalid")).to_have_count(1)
    owner.get_by_label("Maximum replicas").fill("2")
    owner.get_by_role("button", name="Scale").click()
    cluster.expect(1, replicas=2)
    changes = []
    owner.on("request", lambda request: request.method == "POST" and changes.append(request.url.split("/")[-1]))
    for button, state in ("Pause", "paused"), ("Resume", "running"), ("Cancel job", "cancelled"):
        owner.get_by_role("button", name=button).click(click_count=2 if button == "Resume" else 1, delay=50)
        expect(other.get_by_role("region", name="Job").locator(".state")).to_have_text(state)
        expect(owner.locator(".refusal")).to_be_hidden()
    assert changes == ["pause", "resume", "cancel"]
    expect(owner.get_by_role("button", name="Cancel job")).to_have_count(0)
