// Strings only ever become text nodes, so nothing that a model or a worker says can become markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter((child) => child !== "" && child != null));
  return made;
}

export function table(heading, rows) {
  const titles = element("tr", "", ...heading.map((title) => element("th", "", title)));
  return element("table", "", titles, ...rows);
}

export const row = (className, ...cells) => element("tr", className, ...cells.map((cell) => element("td", "", cell)));

export function bar(title, ...shares) {
  const parts = shares.map((share) => {
    const part = element("span", "");
    part.style.width = `${100 * (share || 0)}%`;
    return part;
  });
  return Object.assign(element("div", "bar", ...parts), { title });
}

// Leaves what has not changed alone, so that it can be selected and copied.
export function show(parent, ...children) {
  const same = (child, index) => child.isEqualNode(parent.children[index]);
  if (children.length !== parent.children.length || !children.every(same)) parent.replaceChildren(...children);
}

const dashIfUnknown = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

const withUnit = (value, unit) => `${count(value)}\u00a0${unit}`;

export const count = dashIfUnknown((value) => (value < 1000 ? digits.format(value) : Math.round(value).toLocaleString("en")));
export const percent = dashIfUnknown((share) => `${Math.round(100 * share)}%`);
export const duration = dashIfUnknown((seconds) => (seconds < 1 ? withUnit(seconds * 1000, "ms") : withUnit(seconds, "s")));
export const speed = dashIfUnknown((bytes) => (bytes < 1e9 ? withUnit(bytes / 1e6, "MB/s") : withUnit(bytes / 1e9, "GB/s")));
