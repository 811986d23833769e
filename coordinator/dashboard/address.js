// The address, like `#/jobs?show=failed`. It holds each page's filters, so that Back, a reload and a link keep them.

/** Splits the address. */
export function address() {
  const [path, ...rest] = location.hash.split("?");
  const [, page = "", ...item] = path.split("/");
  return { path: path || "#/", page, item: unescaped(item.join("/")), settings: new URLSearchParams(rest.join("?")) };
}

/** @param {string} text */
function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** Changes one setting, without a new step for Back. An empty one is left out. @param {string} name @param {string} value */
export function setInAddress(name, value) {
  const { path, settings } = address();
  if (value) settings.set(name, value);
  else settings.delete(name);
  history.replaceState(null, "", settings.size > 0 ? `${path}?${settings}` : path);
}

/**
 * Fills fields from the address, and keeps it up to date. What a field holds at first is its default.
 * @param {Record<string, HTMLInputElement | HTMLSelectElement>} fields @param {() => void} onChange
 */
export function keepInAddress(fields, onChange) {
  for (const [name, field] of Object.entries(fields)) {
    const usual = field.value;
    field.value = address().settings.get(name) ?? usual;
    // A menu is left empty by a value that it does not offer.
    field.value ||= usual;
    field.addEventListener("input", () => {
      setInAddress(name, field.value === usual ? "" : field.value);
      onChange();
    });
  }
}
