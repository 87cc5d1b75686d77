// Keeps each `[data-live=SECONDS]` region fresh, by fetching the page again and patching what
// differs. What the reader has opened, focused or typed stays. Every page works without this.

const offline = document.getElementById("offline");

function localiseTimes(root) {
  for (const time of root.querySelectorAll("time[datetime]")) {
    const moment = new Date(time.dateTime);
    time.title = moment.toLocaleString([], { dateStyle: "full", timeStyle: "long" });
    if (time.hasAttribute("data-local")) {
      time.textContent = moment.toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
    }
  }
}

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

// Elements pair up by id, and other nodes by their order among their kind.
function patchChildren(old, fresh) {
  const keyOf = (node) => (node.id ? `#${node.id}` : node.nodeName);
  const unpaired = new Map();
  for (const node of old.childNodes) {
    if (!unpaired.has(keyOf(node))) unpaired.set(keyOf(node), []);
    unpaired.get(keyOf(node)).push(node);
  }
  const wanted = [...fresh.childNodes].map((node) => {
    const twin = unpaired.get(keyOf(node))?.shift();
    if (twin) patch(twin, node);
    return twin ?? node;
  });
  const held = new Set();
  for (const node of [...unpaired.values()].flat()) {
    // If a closed question vanished, the next one's "Approve" would slide under the pointer.
    if (node.hasAttribute?.("data-hold")) {
      node.classList.add("gone");
      held.add(node);
    } else {
      node.remove();
    }
  }
  let place = old.firstChild;
  for (const node of wanted) {
    while (held.has(place)) place = place.nextSibling;
    if (node === place) place = place.nextSibling;
    // Moving an element would take its focus away, so text is moved instead.
    else if (node.parentNode === old && node.nodeType === Node.ELEMENT_NODE && follows(node, place)) {
      place = node.nextSibling;
    } else old.insertBefore(node, place);
  }
}

// Whether only blank text and held elements lie between `place` and `node`.
function follows(node, place) {
  while (place && place !== node && (place.nodeValue?.trim() === "" || place.classList?.contains("gone"))) {
    place = place.nextSibling;
  }
  return place === node;
}

async function refresh(region) {
  const response = await fetch(location.href, {
    headers: { "Retoma-Live": "1" },
    signal: AbortSignal.timeout(30_000),
  });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.getElementById(region.id);
  if (!response.ok || !fresh) {
    const said = page.querySelector("[role=alert]")?.textContent;
    return response.status === 401 ? "You were signed out: reload to sign in." : said || "Trying again…";
  }
  localiseTimes(fresh);
  patch(region, fresh);
  document.dispatchEvent(new Event("refreshed"));
  return "";
}

function keepFresh(region) {
  if (!region?.dataset.live) return;
  const next = async () => {
    if (document.hidden) return document.addEventListener("visibilitychange", next, { once: true });
    const problem = await refresh(region).catch(() => "The server does not answer. Trying again…");
    offline.hidden = !problem;
    offline.textContent = problem && `This page is not up to date. ${problem}`;
    keepFresh(region);
  };
  setTimeout(next, region.dataset.live * 1000);
}

document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.target.ariaBusy) event.preventDefault();
  event.target.ariaBusy = "true";
  setTimeout(() => (event.target.ariaBusy = null), 3000);
});

document.addEventListener("keydown", (event) => {
  if (event.target.matches("input, textarea, select") || event.ctrlKey || event.metaKey) return;
  const target = document.querySelector(`[data-shortcut="${CSS.escape(event.key)}"]`);
  if (target) {
    event.preventDefault();
    target.focus();
  }
});

localiseTimes(document);
keepFresh(document.querySelector("[data-live]"));
