// Groups, ranks, links and what the controller is doing.

import { bar, byId, count, duration, element, row, show, speed, table } from "./dom.js";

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
    controller.blocked && `No group is being started: ${controller.blocked}`,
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
    group.revision && `revision ${group.revision.slice(0, 12)}`,
    group.tensor_parallel > 1 && `tensor parallel ${group.tensor_parallel}`,
    group.pipeline_parallel > 1 && `pipeline parallel ${group.pipeline_parallel}`,
    group.context_parallel > 1 && `context parallel ${group.context_parallel}`,
    group.moe_backend && `MoE backend: ${group.moe_backend}`,
    group.all_to_all && `all-to-all: ${group.all_to_all}`,
    group.max_graph_tokens && `CUDA graphs up to ${group.max_graph_tokens} tokens`,
    group.max_graph_tokens === 0 && "no CUDA graphs",
    group.only_prompts_in_graphs && "prompts that fit no graph go to prefill",
    group.expert_imbalance && `expert imbalance ${group.expert_imbalance.toFixed(2)}×`,
  ];
  const heading = element(
    "div",
    "row",
    element("h3", "", group.name),
    element("span", `badge ${group.state}`, group.state),
    group.slowdown ? element("span", "badge", "straggler") : "",
    element("span", "quiet", facts.filter(Boolean).join(" · ")),
  );
  const columns = ["Rank", "Host", "Device", "Process", "Step", "Peer wait", "Running", "Waiting", "KV pages: held, cached"];
  const hasHostTier = group.ranks.some((rank) => pages(rank, "host_pages"));
  if (hasHostTier) columns.push("In host memory");
  const ranks = group.ranks.length ? table(columns, group.ranks.map((each, index) => rank(each, index, hasHostTier))) : "";
  return element("div", `card ${group.role}`, heading, element("p", "", group.detail), ranks);
}

function rank(rank, index, hasHostTier) {
  const { host, device, pid, running, waiting } = rank;
  const load = [running, waiting, pages(rank, "pages"), ...(hasHostTier ? [pages(rank, "host_pages")] : [])];
  const leads = pages(rank, "pages"); // only a replica's first rank has the counts
  const times = [rank.step_seconds, rank.peer_wait_seconds].map((seconds) => (rank.step_seconds ? duration(seconds) : ""));
  const name = rank.slowdown ? `${index} (${rank.slowdown.toFixed(1)}× slower)` : index;
  return row(rank.slowdown ? "warning" : "", name, host, device, pid, ...times, ...load.map((cell) => (leads ? cell : "")));
}

function pages(rank, tier) {
  const [held, cached, free] = ["held", "cached", "free"].map((state) => rank[`${tier}_${state}`]);
  const pool = held + cached + free;
  return pool ? bar(`${count(held)} held, ${count(cached)} cached, ${count(free)} free`, held / pool, cached / pool) : "";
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
