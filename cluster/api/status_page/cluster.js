// Groups, ranks, links and what the controller is doing.

import { bar, byId, count, element, row, show, speed, table } from "./dom.js";

const MOST_LINKS = 12;
const MOST_DECISIONS = 5;

const layout = (wish) => `${wish.prefill_groups} prefill and ${wish.decode_groups} decode groups`;
const card = (...children) => element("div", "card", ...children);
const list = (items) => element("ul", "", ...items.map((parts) => element("li", "", ...parts)));

export function showCluster(status) {
  const { controller, autoscaling } = status;
  byId("model").textContent = status.served_names[0] ?? "";
  byId("aim").textContent = controller.connected
    ? `${controller.settled ? "Settled at" : "Working towards"} ${layout(controller)}`
    : "";
  show(byId("notices"), ...notices(status));
  show(byId("groups"), ...status.groups.map(group));
  section("links", "KV links", status.links.length && links(status.links));
  section("autoscaling", "Autoscaling", autoscaling && scaling(autoscaling));
  const failures = controller.failures.toReversed().map((failure) => [failure]);
  section("failures", `Failures (${controller.failed_groups} in all)`, failures.length && card(list(failures)));
}

function section(id, title, content) {
  show(byId(id), ...(content ? [element("h2", "", title), content] : []));
}

function notices({ controller, warnings, autoscaling }) {
  const errors = [
    !controller.connected && "This router does not hear from the controller. The groups are as it last heard.",
    controller.reverted && `Change ${controller.change} was reverted: ${controller.reverted}`,
  ];
  return [
    ...errors.filter(Boolean).map((text) => element("li", "error", text)),
    ...[...warnings, ...(autoscaling?.warnings ?? [])].map((text) => element("li", "warning", text)),
  ];
}

function group(group) {
  const facts = [
    group.role,
    group.engine && `${group.engine} engine`,
    group.tensor_parallel > 1 && `tensor parallel ${group.tensor_parallel}`,
    group.pipeline_parallel > 1 && `pipeline parallel ${group.pipeline_parallel}`,
    group.context_parallel > 1 && `context parallel ${group.context_parallel}`,
    group.all_to_all && `all-to-all: ${group.all_to_all}`,
    group.expert_imbalance && `expert imbalance ${group.expert_imbalance.toFixed(2)}×`,
  ];
  const heading = element(
    "div",
    "row",
    element("h3", "", group.name),
    element("span", `badge ${group.state}`, group.state),
    element("span", "quiet", facts.filter(Boolean).join(" · ")),
  );
  const columns = ["Rank", "Host", "Device", "Process", "Running", "Waiting", "KV pages: held, cached"];
  const ranks = group.ranks.length ? table(columns, group.ranks.map(rank)) : "";
  return element("div", `card ${group.role}`, heading, element("p", "", group.detail), ranks);
}

function rank({ host, device, pid, running, waiting, pages_held, pages_cached, pages_free }, index) {
  const pool = pages_held + pages_cached + pages_free;
  if (!pool) return row("", index, host, device, pid, "", "", ""); // its replica's first rank has the counts
  const title = `${count(pages_held)} held, ${count(pages_cached)} cached, ${count(pages_free)} free`;
  return row("", index, host, device, pid, running, waiting, bar(title, pages_held / pool, pages_cached / pool));
}

function links(links) {
  const slowestFirst = links.toSorted((a, b) => a.bytes_per_second - b.bytes_per_second);
  const fastest = slowestFirst.at(-1).bytes_per_second;
  const rows = slowestFirst.slice(0, MOST_LINKS).map(({ source, destination, bytes_per_second, slow }) => {
    const measured = speed(bytes_per_second) + (slow ? " (slow)" : "");
    return row(slow ? "warning" : "", source, destination, measured, bar("", bytes_per_second / fastest));
  });
  const rest = links.length > MOST_LINKS ? `And ${links.length - MOST_LINKS} faster ones.` : "";
  return card(table(["From", "To", "Speed", ""], rows), element("p", "quiet", rest));
}

function scaling(autoscaling) {
  const { policy, dry_run, reason } = autoscaling;
  const wish = `The ${policy} policy ${dry_run ? "advises" : "wants"} ${layout(autoscaling)}${reason && `: ${reason}`}`;
  const decisions = autoscaling.decisions.slice(-MOST_DECISIONS).toReversed().map((decision) => [
    element("span", "quiet", new Date(decision.time * 1000).toLocaleTimeString()),
    ` ${decision.action}, to ${decision.groups} ${decision.role}: ${decision.reason}`,
  ]);
  return card(element("p", "", wish), list(decisions));
}
