// Sends a form without leaving its page. If the reply is lost, the form is still there with its
// request id, so pressing again cannot act twice. Going back to the page would make a new id.

import { patchChildren } from "./patching.js";
import { guardingButtons } from "./presses.js";

const UNKNOWN =
  "The server did not reply, so it is not known whether this arrived. " +
  "Send it again: it will not count twice.";
const SIGNED_OUT = "You are signed out. Sign in again in another tab, and then send this again.";

const banner = document.getElementById("unsent");

// Returns the reply's page, and the address to go to next if it names one. A lost reply has an
// empty page.
export async function post(form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  let reply = { status: 0, next: null, text: "" };
  form.ariaBusy = "true";
  try {
    const response = await fetch(button?.getAttribute("formaction") ?? form.action, {
      method: "POST",
      body,
      headers: { "Retoma-Live": "1" },
      signal: AbortSignal.timeout(30_000),
    });
    reply = { status: response.status, next: response.headers.get("Location"), text: await response.text() };
  } catch {
    // `warn` shows an empty page as an unknown outcome.
  }
  if (!reply.next) form.ariaBusy = null;
  return { ...reply, page: new DOMParser().parseFromString(reply.text, "text/html") };
}

// Says why a form may not have worked.
export function warn(form, { status, page }) {
  const text = status === 401 ? SIGNED_OUT : page.getElementById("trouble")?.textContent ?? UNKNOWN;
  // A refresh would remove the warning from a form that it does not keep.
  if (form.matches("[data-live] form:not([data-keep])")) {
    Object.assign(banner, { textContent: text, hidden: false });
    return;
  }
  for (const stale of form.querySelectorAll(".notice")) stale.remove();
  const notice = Object.assign(document.createElement("p"), { className: "notice warn", role: "alert" });
  notice.textContent = text;
  form.append(notice);
}

// Shows the reasons for a refusal, which `checked` has. What is typed stays.
export function showReasons(form, checked) {
  patchChildren(form, checked);
  form.querySelector("[aria-invalid]")?.focus();
}

// Sends a form that leads to another page when it works.
export async function act(form, button) {
  banner.hidden = true;
  const reply = await post(form, button);
  if (reply.next) return location.assign(reply.next);
  const request = form.elements.request?.value;
  const isTwin = (other) => request && other.matches("[data-checked]") && other.elements.request.value === request;
  const checked = [...reply.page.forms].find(isTwin);
  guardingButtons(() => (checked ? showReasons(form, checked) : warn(form, reply)));
}

// The Back button may bring a page back just as it was left.
addEventListener("pageshow", (event) => {
  if (event.persisted) for (const form of document.forms) form.ariaBusy = null;
});
