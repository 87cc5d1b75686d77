// Calls on the workflows of typed.py. `tsc` fails if a line that expects an error has none.
import createClient from "openapi-fetch";
import type { components, paths } from "./retoma.js";

declare const process: { argv: string[] };
const api = createClient<paths>({ baseUrl: process.argv[2] });

const BUY = "/api/v1/workflows/buy/runs";
const PAY = "/api/v1/workflows/pay%2F%7Bout%7D%20~1";
const TOTAL = "/api/v1/workflows/pay_%7Bout%7D_~1/execute";
const params = { path: { id: "order/1" } };
const order = { sku: "A", giftNote: "hi" };
const tree: components["schemas"]["buy.Tree"] = { label: "a", children: [{ label: "b" }] };

const started = await api.POST(BUY, { body: { id: "order/1", args: { order } } });
await api.POST(BUY, {
  body: { id: "order/1", args: { order }, update: "grow", update_payload: tree, key: "first" },
});
const grown = await api.POST(`${BUY}/{id}/updates/grow`, { params, body: { label: "c" } });
const renamed = await api.POST(`${BUY}/{id}/updates/re%2Fname%20%7B%C3%A9%7D`, { params, body: "B" });
const reply = await api.GET(`${BUY}/{id}/replies/{key}`, {
  params: { path: { id: "order/1", key: "first" } },
});
await api.POST(`${BUY}/{id}/signals/note`, { params, body: "thanks" });
await api.POST(`${BUY}/{id}/signals/close`, { params });
const ended = await api.GET(`${BUY}/{id}/result`, { params });
const paid = await api.POST(`${PAY}/execute`, { body: { args: { original: order, order: { cents: 5 } } } });
const summed = await api.POST(TOTAL, { body: { args: [[1, [2]], { cents: 3 }, { cents: 4 }] } });
const idle = await api.POST("/api/v1/workflows/idle/runs", { body: { args: {} } });
const published = await api.POST("/api/v1/events/shipped", { body: "today" });

const texts: (string | undefined)[] = [
  started.data?.id,
  renamed.data?.result?.label,
  ended.data?.result?.children?.[0].children?.[0].label,
];
const numbers: (number | undefined)[] = [
  grown.data?.result,
  reply.data?.name === "grow" ? reply.data.result : undefined,
  paid.data?.result,
  summed.data?.result?.cents,
  idle.response.status,
  published.response.status,
];
console.log(JSON.stringify([...texts, ...numbers]));

export async function wrong() {
  // @ts-expect-error: no such workflow
  await api.POST("/api/v1/workflows/sell/runs", {});
  // @ts-expect-error: no arguments
  await api.POST(BUY, { body: {} });
  // @ts-expect-error: too few
  await api.POST(BUY, { body: { args: { rush: true } } });
  // @ts-expect-error: an optional one of the wrong type
  await api.POST(BUY, { body: { args: { order, rush: "yes" } } });
  // @ts-expect-error: mixed up
  await api.POST(BUY, { body: { args: { order: true, rush: order } } });
  // @ts-expect-error: it takes none
  await api.POST("/api/v1/workflows/idle/runs", { body: { args: { cents: 1 } } });
  // @ts-expect-error: a required field with an alias is missing
  await api.POST(BUY, { body: { args: { order: { sku: "A" } } } });
  // @ts-expect-error: not one of the literals
  await api.POST(BUY, { body: { args: { order: { ...order, kind: "broken" } } } });
  // @ts-expect-error: the other model that is named Order
  await api.POST(`${PAY}/execute`, { body: { args: { order } } });
  // @ts-expect-error: neither a number nor a list
  await api.POST(TOTAL, { body: { args: ["one"] } });
  // @ts-expect-error: the payload of the other update
  await api.POST(BUY, { body: { args: { order }, update: "grow", update_payload: "B", key: "k" } });
  // @ts-expect-error: deep in a recursive model
  await api.POST(`${BUY}/{id}/updates/grow`, { params, body: { label: "a", children: [{ label: 1 }] } });
  // @ts-expect-error: the type of the other workflow's signal
  await api.POST(`${BUY}/{id}/signals/note`, { params, body: 1 });
  await api.POST(`${PAY}/runs/{id}/signals/note`, { params, body: 1 });
  // @ts-expect-error: no payload
  await api.POST(`${BUY}/{id}/signals/note`, { params });
  // @ts-expect-error: the event is a string
  await api.POST("/api/v1/events/shipped", { body: 1 });
  // @ts-expect-error: and so is the signal, which no workflow lists
  await api.POST("/api/v1/runs/{id}/signals/shipped", { params, body: 1 });
  // @ts-expect-error: an update's result is a number
  grown.data?.result?.length;
  const charged = await api.POST("/api/v1/workflows/charge/execute", {
    body: { args: { charged: { amountCents: 5, cardId: "c" } } },
  });
  charged.data?.result?.amount_cents.toFixed();
  // @ts-expect-error: only an argument has the field under this name
  charged.data?.result?.amountCents;
  // @ts-expect-error: a tree has no such field
  ended.data?.result?.cents;
}
