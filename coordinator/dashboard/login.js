// Logging in with the link that `neap dashboard` prints, and logging out.

import { callApi, describe, isLoggedOut } from "./api.js";
import { report } from "./banner.js";
import { h, section } from "./dom.js";
import { forgetToken, keepToken, ownToken } from "./tokens.js";

/** A link's token, until the coordinator has judged it. */
const OFFERED = "neap-offered";
/** The page that was asked for without a login. The link often opens in another tab. */
const WANTED = "neap-wanted";
/** The start of the key of each token that is still to be revoked, before its id. Any tab finishes the work. */
const LEAVING = "neap-leaving-";

/** Moves a link's token out of the address, and puts the wanted page there. @param {string} previous */
export function takeLink(previous) {
  const link = new URLSearchParams(location.hash.slice(1));
  const token = location.hash.startsWith("#token=") && link.get("token");
  if (!token) return;
  sessionStorage.setItem(OFFERED, token);
  const pages = [link.get("page"), previous, localStorage.getItem(WANTED)];
  history.replaceState(null, "", pages.find((page) => page?.startsWith("#/")) ?? "#/");
}

export const hasLink = () => sessionStorage.getItem(OFFERED) !== null;

/** Logs in with the link only if it works, so that a dead one ends no session. */
export async function tryLink() {
  const token = sessionStorage.getItem(OFFERED) ?? "";
  const works = /^[!-~]+$/.test(token) && (await isAccepted("status", { token }));
  if (token !== sessionStorage.getItem(OFFERED)) return;
  sessionStorage.removeItem(OFFERED);
  if (works) {
    keepToken(token);
    localStorage.removeItem(WANTED);
  } else {
    report("link", `That link has expired, was revoked or is incomplete.${ownToken() && " Your login is unchanged."}`);
  }
}

/** @type {(...call: Parameters<typeof callApi>) => Promise<boolean>} */
const isAccepted = (path, options) =>
  callApi(path, options).then(
    () => true,
    (error) => (isLoggedOut(error) ? false : Promise.reject(error)),
  );

/** This page with this login on another coordinator, whose address has storage of its own. @param {string} url */
export function linkTo(url) {
  return `${url.replace(/\/$/, "")}/#${new URLSearchParams({ token: ownToken(), page: location.hash })}`;
}

export function loginPage() {
  if (location.hash.length > "#/".length) localStorage.setItem(WANTED, location.hash);
  return section("Log in", h("p", {}, "Run ", h("code", {}, "neap dashboard"), ", and open the link that it prints."));
}

/** The link in the browser's history must stop working too. @param {string | null} id `null` for a `token_file`. */
export function logOut(id) {
  if (id) localStorage.setItem(LEAVING + id, ownToken());
  forgetToken();
  if (id) reportUnrevoked(id, "the coordinator has not answered yet");
}

/** @param {string} id @param {string} cause */
function reportUnrevoked(id, cause) {
  const command = h("code", {}, `neap token revoke ${id}`);
  report("logout", [`The link still works, since ${cause}. Keep this page open, or run `, command, "."]);
}

/** Tries to revoke the tokens of those who have logged out, and says so for as long as it cannot. */
export async function revokeLinks() {
  for (const [key, token] of Object.entries(localStorage).filter(([key]) => key.startsWith(LEAVING))) {
    const id = key.slice(LEAVING.length);
    try {
      await isAccepted(`tokens/${id}`, { method: "DELETE", token });
      localStorage.removeItem(key);
    } catch (error) {
      return reportUnrevoked(id, describe(error));
    }
  }
  report("logout", null);
}
