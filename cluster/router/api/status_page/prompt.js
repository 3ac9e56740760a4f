// The box to try a prompt. It calls the same routes as any OpenAI client.

import { byId, count, duration } from "./dom.js";
import { call, events } from "./server.js";

let running = null;

function showOutcome(text, className) {
  Object.assign(byId("outcome"), { textContent: text, className });
}

async function answer(signal) {
  const prompt = byId("prompt").value;
  const [path, input] = byId("as-chat").checked
    ? ["v1/chat/completions", { messages: [{ role: "user", content: prompt }] }]
    : ["v1/completions", { prompt }];
  const settings = { max_tokens: byId("max-tokens").valueAsNumber, stream: true, stream_options: { include_usage: true } };
  if (byId("deployment").value) settings.model = byId("deployment").value;
  const start = performance.now() / 1000;
  let first, usage, finish;
  const response = await call(path, { method: "POST", body: JSON.stringify({ ...input, ...settings }), signal });
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    first ??= performance.now() / 1000;
    usage = event.usage ?? usage;
    for (const choice of event.choices) {
      byId("reasoning").append(choice.delta?.reasoning ?? choice.delta?.reasoning_content ?? "");
      byId("answer").append(choice.delta?.content ?? choice.text ?? "");
      finish = choice.finish_reason ?? finish;
    }
  }
  if (usage.completion_tokens === 1) return `1 token, ended by ${finish}, after ${duration(first - start)}.`;
  const rate = (usage.completion_tokens - 1) / (performance.now() / 1000 - first);
  return `${usage.completion_tokens} tokens, ended by ${finish}. The first after ${duration(first - start)}, then ${count(rate)} a second.`;
}

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  byId("send").textContent = "Stop";
  byId("reasoning").textContent = byId("answer").textContent = "";
  showOutcome("", "quiet");
  try {
    showOutcome(await answer(running.signal), "quiet");
  } catch (error) {
    showOutcome(...(running.signal.aborted ? ["Stopped.", "quiet"] : [error.message, "error"]));
  }
  running = null;
  byId("send").textContent = "Send";
});
