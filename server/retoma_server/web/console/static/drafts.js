// Keeps what is typed in each `form[data-draft]` until it has been sent, for as long as the tab is
// open. Drafts belong to whoever is signed in, and go when that person signs out or another signs in.

import { rowNames, setRows } from "./rows.js";

// One host may have several consoles, each under its own path.
const home = new URL("..", import.meta.url);
const PREFIX = `retoma-draft ${home.pathname} `;
// It is unset where nobody is signed in, as on the sign-in page or on a server without tokens.
const writer = document.querySelector("meta[name=writer]")?.content;
const ownPrefix = `${PREFIX}${JSON.stringify(writer ?? "")} `;
const tabs = new BroadcastChannel(`retoma-writer ${home.pathname}`);
// Once another person has the browser, nothing more is kept.
let isHandedOver = false;

// A browser may forbid storage, or have none left. Forms then work as they do without drafts.
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function dropDrafts(isKept = () => false) {
  stored((storage) => {
    for (const key of Object.keys(storage)) if (key.startsWith(PREFIX) && !isKept(key)) storage.removeItem(key);
  });
}

const keyOf = (form) => `${ownPrefix}${form.elements.writer.value} ${form.dataset.draft}`;
const read = (key) => stored((storage) => JSON.parse(storage.getItem(key)));
const isTick = (control) => ["checkbox", "radio"].includes(control.type);
const controlsOf = (form) => [...form.querySelectorAll("input:not([type=hidden], [type=password]), select, textarea")];

// `request` is the id of a try that may have arrived. The form gets it back along with its text, so
// that sending the text again after a reload cannot act twice.
export function save(form, request = undefined) {
  if (!form?.dataset.draft || isHandedOver) return;
  request ??= read(keyOf(form))?.request;
  const values = controlsOf(form).filter((it) => !isTick(it) || it.checked).map((it) => [it.name, it.value]);
  stored((storage) => storage.setItem(keyOf(form), JSON.stringify({ rows: rowNames(form), values, request })));
}

// Forgets a form that has arrived. One whose reply may yet be a failure can still be asked back.
export function forget(form) {
  if (!form.dataset.draft) return;
  const draft = read(keyOf(form));
  stored((storage) => {
    storage.removeItem(keyOf(form));
    if (draft && "replied" in form.dataset) storage.setItem(`${keyOf(form)} sent`, JSON.stringify(draft));
  });
}

export function restore(form) {
  const sent = read(`${keyOf(form)} sent`);
  const isAskedBack = sent?.request && sent.request === new URLSearchParams(location.search).get("again");
  const draft = read(keyOf(form)) ?? (isAskedBack ? { ...sent, request: "" } : null);
  if (!draft) return;
  if (String(draft.rows) !== String(rowNames(form))) setRows(form, draft.rows);
  const values = new Map(draft.values);
  for (const control of controlsOf(form)) {
    const value = values.get(control.name);
    if (isTick(control)) control.checked = value === control.value;
    else if (value !== undefined) setText(control, value);
    if (value) control.closest("details")?.setAttribute("open", "");
  }
  // The refusal that the server shows is what became of that try, so its id is used up.
  const isUnsure = draft.request && !form.dataset.refused;
  if (isUnsure) form.elements.request.value = draft.request;
  const note = Object.assign(document.createElement("p"), { className: isUnsure ? "notice warn" : "hint" });
  note.textContent = isUnsure
    ? "You sent this before, and it is not known whether it arrived. Send it again: it will not count twice."
    : "What you typed earlier is filled in. It has not been sent.";
  form.querySelector(".feedback").append(note);
}

function setText(control, text) {
  control.value = text;
  if (control.value === text || !control.matches("input")) return;
  // A picker drops a text that it cannot show.
  control.type = "text";
  control.value = text;
}

// Whether a try of this form may have arrived.
export const isUnsure = (form) => Boolean(form.dataset.draft && read(keyOf(form))?.request);

document.addEventListener("input", ({ target }) => save(target.closest("form")));

function handOver() {
  isHandedOver = true;
  dropDrafts();
}

// A sign-out may come before this script has loaded. The fragment of the form's address then stays
// through the redirect, and has the sign-in page tell the other tabs.
function withoutFragment(form) {
  form.action = form.action.split("#")[0];
  return form;
}

if (location.hash === "#signed-out" && document.querySelector("#sign-in")) {
  history.replaceState(null, "", location.pathname);
  handOver();
  tabs.postMessage("");
}

document.addEventListener("submit", ({ target }) => {
  if (!target.matches("#sign-out")) return;
  withoutFragment(target);
  handOver();
  tabs.postMessage("");
});

// Another tab says who is signed in now. This one's text would be shown to them, and sent as theirs.
tabs.addEventListener("message", ({ data }) => {
  if (data === writer || (!writer && data)) return dropDrafts((key) => key.startsWith(`${PREFIX}${JSON.stringify(data)} `));
  handOver();
  document.querySelector("main").replaceChildren();
  // After a sign-out the cookie may not have gone yet, so this tab signs out too.
  const signOut = !data && document.querySelector("#sign-out");
  if (signOut) withoutFragment(signOut).submit();
  else location.replace(home);
});

if (writer) {
  dropDrafts((key) => key.startsWith(ownPrefix));
  tabs.postMessage(writer);
}
