// Follows a run's streams in the `[data-stream=URL]` panel, once the page has one. All text is kept,
// since a reset may withdraw any part of it, and only its end is drawn until more is asked for.

const FIRST_SHOWN = 100_000;
const RETRY_MS = 3000;

let source = null;
let after = 0;
let ended = false;
const outputs = new Map();

function element(name, properties = {}) {
  return Object.assign(document.createElement(name), properties);
}

// One stream. Its text is in passages, each from one source.
class Output {
  passages = [];
  attempts = new Map();
  withdrawn = 0;
  limit = FIRST_SHOWN;
  text = element("pre", { tabIndex: 0 });
  earlier = element("button", { textContent: "Show earlier text", className: "plain", hidden: true });
  note = element("p", { className: "quiet small", hidden: true });

  constructor(panel, name) {
    panel.append(element("h3", { textContent: name }), this.earlier, this.text, this.note);
    this.earlier.addEventListener("click", () => {
      this.limit *= 4;
      this.draw();
      this.text.scrollTop = 0;
      this.text.focus();
    });
  }

  // An attempt's text stays together, so that attempts which run side by side can each be read.
  add(from, text) {
    const last = this.passages.at(-1);
    let passage = from === "workflow" ? last?.from === from && last : this.attempts.get(from);
    if (!passage) {
      const node = document.createTextNode("");
      passage = { from, text: "", node, span: element("span", { title: from }), start: 0 };
      passage.span.append(node);
      this.passages.push(passage);
      this.attempts.set(from, passage);
    }
    passage.text += text;
    this.drawSoon();
  }

  withdraw(from) {
    for (const passage of this.passages) if (passage.from === from) passage.span.remove();
    this.passages = this.passages.filter((passage) => passage.from !== from);
    if (this.attempts.delete(from)) this.withdrawn += 1;
    this.drawSoon();
  }

  drawSoon() {
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    const { text } = this;
    const isAtEnd = text.scrollHeight - text.scrollTop - text.clientHeight <= 40;
    let room = this.limit;
    let next = null;
    let isCut = false;
    for (const passage of this.passages.toReversed()) {
      let start = Math.max(0, passage.text.length - Math.max(room, 0));
      // Nothing is taken from under somebody who has scrolled back to read.
      if (!isAtEnd && passage.span.isConnected) start = Math.min(start, passage.start);
      room -= passage.text.length;
      isCut ||= start > 0;
      if (start && start === passage.text.length) {
        passage.span.remove();
        continue;
      }
      // Adding to the text that is there keeps a selection in it.
      if (start === passage.start) passage.node.appendData(passage.text.slice(start + passage.node.length));
      else passage.node.data = passage.text.slice(start);
      passage.start = start;
      if (!passage.span.isConnected) text.insertBefore(passage.span, next);
      next = passage.span;
    }
    this.frame = 0;
    this.earlier.hidden = !isCut;
    this.note.hidden = !this.withdrawn;
    const attempts = this.withdrawn === 1 ? "an attempt" : `${this.withdrawn} attempts`;
    this.note.textContent = `The text of ${attempts} that did not finish was withdrawn.`;
    if (isAtEnd) text.scrollTop = text.scrollHeight;
  }
}

// Text runs on, as a model's tokens do. Anything else is shown as it was sent, since parsing
// would round large integers. `value` is the last member but for three that are plain.
function textOf(chunk, data) {
  if (typeof chunk.value === "string") return chunk.value;
  return `${data.slice(data.indexOf('"value":') + 8, data.lastIndexOf(',"source":'))}\n`;
}

function show(panel, event) {
  const chunk = JSON.parse(event.data);
  if (!outputs.has(chunk.stream)) outputs.set(chunk.stream, new Output(panel, chunk.stream));
  after = chunk.offset;
  if (chunk.reset) outputs.get(chunk.stream).withdraw(chunk.source);
  else outputs.get(chunk.stream).add(chunk.source, textOf(chunk, event.data));
}

function report(panel, text) {
  Object.assign(panel.querySelector("[role=status]"), { textContent: text, hidden: !text });
}

function end(panel, text) {
  ended = true;
  source.close();
  report(panel, text);
}

// A browser has few connections to each server, so a hidden tab gives its own up.
function follow() {
  const panel = document.querySelector("[data-stream]");
  if (!panel || ended || document.hidden) return source?.close();
  if (source && source.readyState !== EventSource.CLOSED) return;
  source = new EventSource(`${panel.dataset.stream}&after=${after}`);
  for (const name of ["chunk", "reset"]) source.addEventListener(name, (event) => show(panel, event));
  source.addEventListener("open", () => report(panel, ""));
  source.addEventListener("end", () => end(panel, outputs.size ? "" : "Its text is no longer kept."));
  source.addEventListener("refused", () => end(panel, "The rest of the stream cannot be read: reload the page."));
  source.addEventListener("error", () => {
    report(panel, "The stream was cut off, so this may not be all of it. Trying again…");
    // After an error status, the browser would not try again by itself.
    setTimeout(follow, RETRY_MS);
  });
}

document.addEventListener("refreshed", follow);
document.addEventListener("visibilitychange", follow);
follow();
