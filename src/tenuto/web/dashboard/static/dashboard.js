// Keeps the page up to date, and spares links and forms a full load. All of them work without it.

import { morph } from "./morph.js";

const $ = (selector, within = document) => within.querySelector(selector);
const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");

let latest = 0; // Only the newest request may change the page.
let refreshTimer, toastTimer;

function show(fresh) {
  document.title = fresh.title;
  const before = answerButtons();
  morph($("#page"), $("#page", fresh));
  // A button that has just moved under the pointer must not take a click meant for another.
  for (const [button, top] of answerButtons()) {
    if (before.get(button) === top) continue;
    button.ariaDisabled = "true";
    setTimeout(() => (button.ariaDisabled = null), 600);
  }
}

function answerButtons() {
  const buttons = [...document.querySelectorAll(".wait button")];
  return new Map(buttons.map((button) => [button, button.getBoundingClientRect().top]));
}

function keepFresh() {
  const seconds = Number($("#page").dataset.refresh);
  clearTimeout(refreshTimer);
  if (seconds) refreshTimer = setTimeout(() => (document.hidden ? keepFresh() : load()), seconds * 1000);
}

async function load() {
  const mine = ++latest;
  clearTimeout(refreshTimer);
  let fresh = null;
  try {
    const response = await fetch(location.href);
    if (response.ok) fresh = await parse(response);
  } catch {
    // The banner says so.
  }
  if (mine !== latest) return true;
  const isOurs = Boolean(fresh && $("#page", fresh));
  if (isOurs) show(fresh);
  $("#offline").hidden = isOurs;
  keepFresh();
  return isOurs;
}

function announce(text) {
  const address = new URL(location);
  address.searchParams.delete("notice");
  history.replaceState(null, "", address);
  $("#toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").textContent = ""), 8000);
}

async function submit(form, button) {
  const refuse = (why) => ($(".refusal", form).textContent = why);
  refuse("");
  form.ariaBusy = "true";
  try {
    const body = new URLSearchParams(new FormData(form, button));
    const fresh = await parse(await fetch(form.getAttribute("action"), { method: "POST", body }));
    if (!$("#page", fresh) || $("#problem", fresh)) {
      refuse($("#problem", fresh)?.textContent ?? "The server could not take that. See its log.");
    } else {
      announce($("#toast", fresh).textContent);
      await load();
    }
  } catch {
    refuse("The server does not answer. Try again.");
  }
  form.ariaBusy = null;
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  if (form.ariaBusy || event.submitter?.ariaDisabled) return;
  if (!form.dataset.confirm || confirm(form.dataset.confirm)) submit(form, event.submitter);
});

document.addEventListener("click", async (event) => {
  const link = event.target.closest("a[data-swap]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  const showsDetail = link.dataset.swap === "detail";
  history.pushState(null, "", link.href);
  if (!(await load())) location.reload();
  else if (showsDetail && $("#detail").getBoundingClientRect().top > innerHeight - 120) {
    $("#detail").scrollIntoView();
  }
});

document.addEventListener("change", (event) => {
  if (event.target.matches(".search select")) event.target.form.requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, select, textarea")) return;
  const rows = [...document.querySelectorAll("[data-row]")];
  const focused = rows.indexOf(event.target);
  const step = { j: 1, k: -1, ...(focused < 0 ? {} : { ArrowDown: 1, ArrowUp: -1 }) }[event.key];
  const from = focused < 0 ? rows.findIndex((row) => row.ariaCurrent) : focused;
  const target = event.key === "/" ? $("input[type=search]") : step && rows[from + step];
  if (target) {
    event.preventDefault();
    target.focus();
  }
});

addEventListener("popstate", load);
announce($("#toast").textContent);
keepFresh();
