import { showCluster } from "./cluster.js";
import { byId, element, show } from "./dom.js";
import { showExperts } from "./experts.js";
import "./prompt.js";
import { call, forgetKey, hasKey, setKey } from "./server.js";
import { showTraffic } from "./traffic.js";

const POLL_MILLISECONDS = 1000;
const TIMEOUT_MILLISECONDS = 5000;
const main = document.querySelector("main");
let timer;

function showState(text, className) {
  Object.assign(byId("state"), { textContent: text, className: `badge ${className}` });
}

function showDeployments({ status: { deployment, deployments }, ready }) {
  const select = byId("deployment");
  const labels = deployments.map((name, index) => (ready[index] ? name : `${name} (not ready)`));
  // Replacing the options would close the open list.
  if (labels.join() !== [...select.options].map((option) => option.text).join()) {
    show(select, ...labels.map((label, index) => new Option(label, deployments[index])));
  }
  select.value = deployment;
  select.hidden = !deployments.length;
  byId("model").hidden = !select.hidden;
}

function askForKey(refusal) {
  forgetKey();
  showState("locked", "");
  byId("refusal").textContent = refusal;
  byId("login").hidden = false;
  main.hidden = byId("change-key").hidden = true;
  byId("key").focus();
}

async function poll() {
  clearTimeout(timer);
  if (!byId("login").hidden) return;
  if (!document.hidden) await refresh();
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MILLISECONDS);
}

async function refresh() {
  const model = byId("deployment").value;
  let snapshot;
  try {
    const query = new URLSearchParams({ model, experts: byId("expert-group").value });
    snapshot = await (await call(`status?${query}`, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) })).json();
  } catch (error) {
    if (error.needsKey) return askForKey(hasKey() ? error.message : "");
    showState("unreachable", "failed");
    show(byId("notices"), element("li", "error", `The router does not answer (${error.message}). What follows is old.`));
    main.classList.add("stale");
    return;
  }
  if (!byId("login").hidden || model !== byId("deployment").value) return;
  main.hidden = false;
  main.classList.remove("stale");
  byId("change-key").hidden = !hasKey();
  showState(...(snapshot.status.ready ? ["ready", "ready"] : ["not ready", ""]));
  showDeployments(snapshot);
  showCluster(snapshot.status);
  showTraffic(snapshot);
  showExperts(snapshot.experts);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  byId("login").hidden = true;
  poll();
});
byId("change-key").addEventListener("click", () => askForKey(""));
byId("deployment").addEventListener("change", poll);
byId("expert-group").addEventListener("change", poll);
poll();
