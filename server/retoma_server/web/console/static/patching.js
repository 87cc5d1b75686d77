// Makes part of the page equal to a fresh copy of it, by changing only what differs. What the
// reader has opened, focused or typed stays. `[data-keep]` is never changed, and `[data-hold]` is
// never removed.

export function patch(old, fresh) {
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
export function patchChildren(old, fresh) {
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
