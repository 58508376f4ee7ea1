// Keeps the page up to date by changing only what differs, so that the reader keeps their place.
const READERS_OWN = ["open", "tabindex"];
const PATIENCE_MS = { queue: 15000, views: 180000 };
const PAUSE_MS = { queue: 2000, views: 5000 };
const troubles = { queue: "", views: byId("trouble").textContent };
const [versions, rounds, timers] = [{}, { queue: 0, views: 0 }, {}];
let updated = new Date();
let isOld = "old" in document.querySelector("main").dataset; // A large page opens as it was last drawn.

function morph(old, fresh) {
  if (old.isEqualNode(fresh) || (old.tagName === "SELECT" && old === document.activeElement)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (READERS_OWN.includes(name) || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  const wanted = new Set([...fresh.children].map((child) => child.id));
  const named = new Map([...old.children].filter((child) => child.id).map((child) => [child.id, child]));
  for (const [id, child] of named) if (!wanted.has(id)) child.remove();
  let place = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const isAlike = place && !place.id && place.nodeName === child.nodeName;
    const twin = child.id ? named.get(child.id) : isAlike ? place : null;
    // Moving an element would take its focus away, so the unnamed nodes before it are removed instead.
    while (twin && place && place !== twin && !place.id) place = drop(place);
    if (twin && twin === place) place = place.nextSibling;
    else old.insertBefore(twin ?? child, place);
    if (twin) morph(twin, child);
  }
  while (place) place = drop(place);
  if (old.tagName === "SELECT") old.value = old.querySelector("[selected]")?.value ?? "";
}

function drop(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

async function ask(part) {
  // Not from `location.href`, which may hold the credentials that `fetch` refuses.
  const url = new URL(`page/${part}${location.search}`, location.origin + location.pathname);
  const headers = versions[part] ? { "If-None-Match": versions[part] } : {};
  try {
    const answer = await fetch(url, { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS[part]) });
    const text = await answer.text();
    if (answer.status === 304) return {};
    if (answer.ok) return { html: text, version: answer.headers.get("ETag") };
    const isOurs = answer.headers.has("Veritune-Trouble");
    return { trouble: isOurs ? text : `The server answers with status ${answer.status}.` };
  } catch {
    return { trouble: "The server does not answer." };
  }
}

async function refresh(part) {
  clearTimeout(timers[part]);
  const round = ++rounds[part];
  if (document.hidden) return;
  const { html, version, trouble = "" } = await ask(part);
  if (round !== rounds[part]) return; // The filters have changed since.
  timers[part] = setTimeout(refresh, PAUSE_MS[part], part);
  if (html) {
    for (const fresh of [...new DOMParser().parseFromString(html, "text/html").body.children]) morph(byId(fresh.id), fresh);
    versions[part] = version;
    enterMaps();
  }
  if (part === "views") {
    document.querySelector("main").ariaBusy = false;
    isOld = false;
  }
  troubles[part] = trouble;
  showState();
}

function showState() {
  const trouble = troubles.queue || troubles.views;
  if (!trouble) updated = new Date();
  const time = `${updated.toISOString().slice(11, 19)} UTC`;
  const message = trouble && `${trouble} This is the page as of ${time}; it keeps trying.`;
  if (byId("trouble").textContent !== message) byId("trouble").textContent = message;
  byId("trouble").hidden = !trouble;
  if (!isOld) byId("clock").textContent = trouble ? "Not live" : `Live, ${time}`;
}

const refreshAll = () => Object.keys(rounds).forEach(refresh);
document.addEventListener("visibilitychange", refreshAll);

function reload() {
  document.querySelector("main").ariaBusy = true;
  refreshAll();
}

for (const part in rounds) timers[part] = setTimeout(refresh, isOld ? 0 : PAUSE_MS[part], part);
