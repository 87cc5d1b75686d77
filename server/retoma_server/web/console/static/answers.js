// Sends the answer on a card without leaving the page. The card stays where it is and shows what
// became of the answer, so no other card moves under the pointer, and a lost reply loses nothing.

import { patchChildren } from "./patching.js";
import { guardingButtons } from "./presses.js";

const UNKNOWN =
  "The server did not reply, so it is not known whether your answer arrived. " +
  "Send it again: it will not count twice.";
const SIGNED_OUT = "You are signed out. Sign in again in another tab, and then send this again.";

// How many answers have been sent from this page and are no longer on their way.
export let answersEnded = 0;

// The forms in which the reader has typed.
const edited = new WeakSet();

// Gives a fresh form to each card whose question is asked again because a validator refused its
// answer. What the reader is still writing stays.
export function reopenRefused(region, fresh) {
  for (const form of fresh.querySelectorAll(".approval form[data-refused]")) {
    const id = form.closest(".approval").id;
    const card = region.querySelector(`#${id}`) ?? [...region.querySelectorAll(`[data-was=${id}]`)].pop();
    const old = card?.querySelector("form");
    if (!old || old.ariaBusy) continue;
    if (!card.id || (old.dataset.refused !== form.dataset.refused && !edited.has(old))) {
      card.id = id;
      old.replaceWith(form.cloneNode(true));
    }
  }
}

// Puts the outcome in the place of the buttons, for good.
function close(card, form, outcome) {
  card.style.minHeight = `${card.getBoundingClientRect().height}px`;
  card.classList.add("gone", "answered");
  // Without its id, no refresh can make this card ask again.
  card.dataset.was = card.id;
  card.removeAttribute("id");
  for (const stale of card.querySelectorAll(".notice, .problem, .badge")) stale.remove();
  for (const control of form.elements) {
    control.disabled = true;
    control.ariaInvalid = null;
  }
  form.querySelector(".buttons").replaceChildren(outcome);
  outcome.tabIndex = -1;
  if (document.activeElement === document.body) outcome.focus({ preventScroll: true });
}

function warn(form, text) {
  form.querySelector(":scope > .notice")?.remove();
  const notice = Object.assign(document.createElement("p"), { className: "notice warn", role: "alert" });
  notice.textContent = text;
  form.append(notice);
}

function show(card, form, status, page) {
  const outcome = page.getElementById("outcome");
  const checked = page.querySelector(".approval form");
  if (outcome) {
    outcome.removeAttribute("id");
    close(card, form, outcome);
  } else if (checked) {
    patchChildren(form, checked);
    form.querySelector("[aria-invalid]")?.focus();
  } else {
    warn(form, status === 401 ? SIGNED_OUT : page.getElementById("trouble")?.textContent ?? UNKNOWN);
  }
}

async function send(card, form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  form.ariaBusy = "true";
  edited.add(form);
  let status = 0;
  let text = "";
  try {
    const headers = { "Retoma-Live": "1" };
    const response = await fetch(form.action, { method: "POST", body, headers, signal: AbortSignal.timeout(30_000) });
    [status, text] = [response.status, await response.text()];
  } catch {
    // An empty page is shown as an unknown outcome.
  }
  form.ariaBusy = null;
  answersEnded += 1;
  guardingButtons(() => show(card, form, status, new DOMParser().parseFromString(text, "text/html")));
}

document.addEventListener("input", (event) => event.target.form && edited.add(event.target.form));

document.addEventListener("submit", (event) => {
  const form = event.target;
  const card = form.closest(".approval");
  if (!card) return;
  event.preventDefault();
  if (!form.ariaBusy) send(card, form, event.submitter);
});
