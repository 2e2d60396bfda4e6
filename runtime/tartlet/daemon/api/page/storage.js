// What this browser keeps, as JSON, and apart for each tenant.

let prefix = null;

/** Until then, nothing is read or kept. */
export function belongTo(tenant) {
  prefix = `tenant ${JSON.stringify(tenant)} `;
}

export const read = (name, area) => prefix && JSON.parse(raw(prefix + name, area) ?? "null");

/** Says whether it is kept. Null removes it. */
export const write = (name, value, area) =>
  Boolean(prefix) && setRaw(prefix + name, value === null ? null : JSON.stringify(value), area);

/** The rest of each name that starts so. */
export const namesAfter = (start) => (prefix ? rawNamesAfter(prefix + start) : []);

export function forgetAll() {
  for (const name of namesAfter("")) write(name, null);
  write("choice", null, "sessionStorage");
  prefix = null;
}

// These belong to no tenant. Storage may be full, or forbidden.

export const raw = (name, area = "localStorage") => attempt(() => window[area].getItem(name), null);

export const setRaw = (name, text, area = "localStorage") =>
  attempt(() => {
    if (text === null) window[area].removeItem(name);
    else window[area].setItem(name, text);
    return true;
  }, false);

export const rawNamesAfter = (start) =>
  attempt(() => Object.keys(localStorage), [])
    .filter((name) => name.startsWith(start))
    .map((name) => name.slice(start.length));

function attempt(work, otherwise) {
  try {
    return work();
  } catch {
    return otherwise;
  }
}
