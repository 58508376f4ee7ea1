// Filters, links into folded parts, and the keyboard in heat maps. The content itself is in the HTML.
"use strict";
const byId = (id) => document.getElementById(id);
const isLive = "live" in document.body.dataset;

function filter() {
  const [kernel, device] = [byId("kernel").value, byId("device").value];
  for (const part of document.querySelectorAll("[data-kernel]")) {
    const isOtherDevice = device && "device" in part.dataset && part.dataset.device !== device;
    part.hidden = Boolean((kernel && part.dataset.kernel !== kernel) || isOtherDevice);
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

if (!isLive) document.addEventListener("change", filter);
enterMaps();
reveal(location.hash.slice(1));
