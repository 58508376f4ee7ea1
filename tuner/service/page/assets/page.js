// Filters, links into folded parts, and the keyboard in heat maps. The content itself is in the HTML.
"use strict";
const byId = (id) => document.getElementById(id);
const isLive = "live" in document.body.dataset;
const FILTERS = ["kernel", "device"];

// A job that has no device yet is shown under every device that could take it.
const isOn = (devices, device) => ["any", "cuda"].includes(devices) || devices.split(" ").includes(device);

function filter() {
  const [kernel, device] = FILTERS.map((id) => byId(id).value);
  for (const part of document.querySelectorAll("[data-kernel]")) {
    part.hidden = Boolean((kernel && part.dataset.kernel !== kernel) || (device && !isOn(part.dataset.device, device)));
  }
  for (const note of document.querySelectorAll(".hides")) {
    const count = note.parentElement.querySelectorAll("tr[hidden]").length;
    note.textContent = `The filter hides ${count} job${count === 1 ? "" : "s"} of other kernels or devices.`;
    note.hidden = !count;
    note.parentElement.querySelector(".tally").hidden = Boolean(count);
  }
  if (!byId("totals")) return;
  byId("totals").hidden = Boolean(document.querySelector("#overview tr[hidden]")); // They count every row.
  byId("nothing").hidden = Boolean(document.querySelector("#overview tbody tr:not([hidden])"));
}

function reveal(id) {
  const target = byId(id);
  for (let part = target; part; part = part.parentElement) if (part.tagName === "DETAILS") part.open = true;
  target?.scrollIntoView();
}

const readout = Object.assign(document.createElement("p"), { id: "readout" });
readout.setAttribute("role", "status");
document.body.append(readout);

function describe(cell) {
  readout.textContent = cell ? cell.title || "Nothing is tuned or missed here." : "";
  if (!byId(cell?.dataset.entry)) return;
  const link = { href: `#${cell.dataset.entry}`, textContent: "Go to its entry (Enter)" };
  readout.append("\n", Object.assign(document.createElement("a"), link));
}

// A map is one stop for the Tab key, and the arrows move within it.
function enterMaps() {
  for (const map of document.querySelectorAll(".map")) {
    if (!map.querySelector("[tabindex]")) map.querySelector("td[title]")?.setAttribute("tabindex", 0);
  }
}

function visit(cell) {
  const last = cell.closest(".map").querySelector("[tabindex]");
  cell.tabIndex = 0;
  cell.focus();
  if (last !== cell) last?.removeAttribute("tabindex");
}

document.addEventListener("keydown", (event) => {
  const cell = event.target.closest(".map td");
  if (!cell || event.altKey || event.ctrlKey || event.metaKey) return;
  const next = {
    ArrowLeft: cell.previousElementSibling,
    ArrowRight: cell.nextElementSibling,
    ArrowUp: cell.parentElement.previousElementSibling?.cells[cell.cellIndex],
    ArrowDown: cell.parentElement.nextElementSibling?.cells[cell.cellIndex],
  };
  if (event.key in next) event.preventDefault();
  if (next[event.key]?.tagName === "TD") visit(next[event.key]);
  if (event.key === "Enter") readout.querySelector("a")?.click();
  if (event.key === "Escape") describe(null);
});

document.addEventListener("focusin", ({ target }) => readout.contains(target) || describe(target.closest(".map td")));

document.addEventListener("click", ({ target }) => {
  const [cell, link] = [target.closest(".map td"), target.closest("a[href^='#']")];
  if (cell) visit(cell);
  if (link) reveal(link.hash.slice(1));
  if (link || !readout.contains(target)) setTimeout(describe, 0, cell);
});

// Each step of the history keeps its filters, so that Back and Forward restore them.
const chosen = () => Object.fromEntries(FILTERS.map((id) => [id, byId(id)?.value ?? ""]));
let shown = chosen();

function show(filters) {
  const isNew = FILTERS.some((id) => filters[id] !== shown[id]);
  shown = filters;
  for (const id of FILTERS) if (byId(id)) byId(id).value = filters[id];
  history.replaceState(filters, "");
  if (isNew) (isLive ? reload : filter)();
}

document.addEventListener("change", () => {
  const query = FILTERS.filter((id) => byId(id).value).map((id) => `${id}=${byId(id).value}`);
  history.pushState(null, "", isLive ? `?${query.join("&")}` : undefined);
  show(chosen());
});
// A link within the page makes a step that has no state yet.
addEventListener("popstate", ({ state }) => show(state ?? shown));
addEventListener("pageshow", () => show(isLive ? shown : (history.state ?? shown)));
enterMaps();
reveal(location.hash.slice(1));
