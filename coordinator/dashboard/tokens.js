// Where the token is kept. Unlike a cookie, it is sent only where this page sends it.
//
// Each tab has its own, so that a login elsewhere cannot change whom it acts as. A new tab starts with the latest.

const TOKEN = "neap-token";

/** It is empty if this tab is not logged in. */
export const ownToken = () => sessionStorage.getItem(TOKEN) ?? "";

/** @param {string} token */
export function keepToken(token) {
  for (const storage of [sessionStorage, localStorage]) storage.setItem(TOKEN, token);
}

export function forgetToken() {
  if (localStorage.getItem(TOKEN) === ownToken()) localStorage.removeItem(TOKEN);
  sessionStorage.setItem(TOKEN, "");
}

/** Takes the latest login if this tab is new, and any later one while it has none. @param {() => void} onLater */
export function shareLogins(onLater) {
  const latest = localStorage.getItem(TOKEN);
  if (latest && sessionStorage.getItem(TOKEN) === null) sessionStorage.setItem(TOKEN, latest);
  addEventListener("storage", ({ key, newValue }) => {
    if (key !== TOKEN || !newValue || ownToken()) return;
    sessionStorage.setItem(TOKEN, newValue);
    onLater();
  });
}
