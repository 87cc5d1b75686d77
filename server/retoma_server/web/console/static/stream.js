// Follows a run's streams in the `[data-stream=URL]` panel, once the page has one.

const MOST_SHOWN = 5000;

let source = null;
let after = 0;
let ended = false;
const outputs = new Map();

function outputFor(panel, name) {
  if (!outputs.has(name)) {
    const heading = document.createElement("h3");
    const output = document.createElement("pre");
    heading.textContent = name;
    output.tabIndex = 0;
    output.scrolledUp = false;
    output.addEventListener("scroll", () => {
      output.scrolledUp = output.scrollHeight - output.scrollTop - output.clientHeight > 40;
    });
    panel.append(heading, output);
    outputs.set(name, output);
  }
  return outputs.get(name);
}

// Text runs on, as a model's tokens do. Anything else is shown as it was sent, since parsing
// would round large integers. `value` is the last member but for three that are plain.
function textOf(chunk, data) {
  if (typeof chunk.value === "string") return chunk.value;
  return `${data.slice(data.indexOf('"value":') + 8, data.lastIndexOf(',"source":'))}\n`;
}

function show(panel, event) {
  const chunk = JSON.parse(event.data);
  const output = outputFor(panel, chunk.stream);
  after = event.lastEventId;
  if (chunk.reset) {
    for (const piece of [...output.children]) if (piece.title === chunk.source) piece.remove();
    return;
  }
  const piece = document.createElement("span");
  piece.title = chunk.source;
  piece.textContent = textOf(chunk, event.data);
  output.append(piece);
  output.shown = (output.shown ?? 0) + 1;
  if (output.shown > MOST_SHOWN && output.childElementCount > MOST_SHOWN) {
    output.firstChild.remove();
    output.classList.add("cut");
  }
  output.scrolling ||= requestAnimationFrame(() => {
    output.scrolling = 0;
    if (!output.scrolledUp) output.scrollTop = output.scrollHeight;
  });
}

// A browser has few connections to each server, so a hidden tab gives its own up.
function follow() {
  const panel = document.querySelector("[data-stream]");
  if (!panel || ended || document.hidden) return source?.close();
  if (source && source.readyState !== EventSource.CLOSED) return;
  source = new EventSource(`${panel.dataset.stream}&after=${after}`);
  for (const name of ["chunk", "reset"]) source.addEventListener(name, (event) => show(panel, event));
  for (const name of ["end", "refused"]) {
    source.addEventListener(name, () => {
      ended = true;
      source.close();
    });
  }
}

document.addEventListener("refreshed", follow);
document.addEventListener("visibilitychange", follow);
follow();
