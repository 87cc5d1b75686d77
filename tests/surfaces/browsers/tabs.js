// Holds chats of the `ai` package, as browser tabs would. Each line of input calls a function.
import { createInterface } from "node:readline";
import { AbstractChat, DefaultChatTransport, readUIMessageStream } from "ai";
import { transportFor } from "./transport.js";

// Keeps copies, as React's state does, so that a change which the SDK does not announce is missed.
class State {
  status = "ready";
  snapshot = (thing) => structuredClone(thing);
  pushMessage = (message) => this.messages.push(this.snapshot(message));
  popMessage = () => this.messages.pop();
  replaceMessage = (index, message) => (this.messages[index] = this.snapshot(message));

  constructor(messages) {
    this.messages = messages;
  }
}

class Chat extends AbstractChat {}

const tabs = {};
const question = (id, text) => ({ id, role: "user", parts: [{ type: "text", text }] });

function open(name, transport, messages, headers) {
  const toolCalls = [];
  const onToolCall = ({ toolCall }) => void toolCalls.push(toolCall);
  const chat = new Chat({ transport, state: new State(messages), onToolCall });
  tabs[name] = { chat, toolCalls, options: { headers } };
}

const functions = {
  // A tab that reads one reply straight from Retoma's HTTP API.
  follow(name, api, key, headers = {}) {
    const transport = new DefaultChatTransport({ prepareReconnectToStreamRequest: () => ({ api }) });
    open(name, transport, [question(key, "?")], headers);
    functions.resume(name);
  },
  // A tab of the app in the docs.
  visit(name, url, user, messages = []) {
    const lastKey = () => tabs[name].chat.messages.findLast((it) => it.role === "user").id;
    open(name, transportFor(url, lastKey), messages, { user });
  },
  send: (name, text) => void tabs[name].chat.sendMessage({ text }, tabs[name].options),
  edit: (name, messageId, text) => tabs[name].chat.sendMessage({ text, messageId }, tabs[name].options),
  regenerate: (name) => tabs[name].chat.regenerate(tabs[name].options),
  resume: (name) => void tabs[name].chat.resumeStream(tabs[name].options),
  hangUp: (name) => tabs[name].chat.stop(),
  look(name) {
    const { chat, toolCalls } = tabs[name];
    return { status: chat.status, error: chat.error?.message, messages: chat.messages, toolCalls };
  },
  // The final message of each of these response bodies.
  async read(bodies) {
    const messages = [];
    for (const body of bodies) {
      const transport = new DefaultChatTransport({ fetch: async () => new Response(body) });
      const stream = await transport.reconnectToStream({ chatId: "any" });
      let last;
      for await (last of readUIMessageStream({ stream, terminateOnError: true }));
      messages.push(last);
    }
    return messages;
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [name, ...args] = JSON.parse(line);
  console.log(JSON.stringify((await functions[name](...args)) ?? null));
}
