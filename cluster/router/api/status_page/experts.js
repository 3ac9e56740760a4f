// The heat map: a row for each layer, a column for each expert, and load relative to the layer's mean.

import { byId, count, show } from "./dom.js";

const COLOURS = [[238, 243, 251], [127, 168, 232], [240, 170, 70], [190, 40, 40]]; // at 0, 1, 2 and 3 times the mean
const canvas = byId("heat");
let layers = [];
let pointer = null;

const mean = (tokens) => tokens.reduce((sum, each) => sum + each, 0) / tokens.length || 1;

function colour(load) {
  const position = Math.min(load, COLOURS.length - 1);
  const [low, high] = [COLOURS[Math.floor(position)], COLOURS[Math.ceil(position)]];
  return [...low.map((channel, index) => channel + (high[index] - channel) * (position % 1)), 255];
}

export function showExperts(experts) {
  layers = experts.layers;
  byId("experts").hidden = !layers[0]?.length;
  if (byId("experts").hidden) return;
  show(byId("expert-group"), ...experts.groups.map((name) => new Option(name)));
  if (!byId("expert-group").matches(":focus")) byId("expert-group").value = experts.group;

  Object.assign(canvas, { width: layers[0].length, height: layers.length });
  canvas.style.height = `${layers.length * Math.min(Math.max(Math.floor(240 / layers.length), 3), 24)}px`;
  const image = new ImageData(canvas.width, canvas.height);
  layers.forEach((tokens, layer) => {
    const usual = mean(tokens);
    tokens.forEach((each, expert) => image.data.set(colour(each / usual), 4 * (layer * canvas.width + expert)));
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  showCaption();
}

function showCaption() {
  const tokens = layers[pointer?.layer];
  const load = tokens?.[pointer.expert];
  byId("heat-caption").textContent = load === undefined
    ? `${canvas.height} layers down, ${canvas.width} experts across`
    : `Layer ${pointer.layer}, expert ${pointer.expert}: ${count(load)} tokens, ${count(load / mean(tokens))}× the mean`;
}

canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
  pointer = {
    layer: Math.floor((offsetY / canvas.clientHeight) * canvas.height),
    expert: Math.floor((offsetX / canvas.clientWidth) * canvas.width),
  };
  showCaption();
});
canvas.addEventListener("pointerleave", () => {
  pointer = null;
  showCaption();
});
byId("heat-scale").style.background = `linear-gradient(to right, ${COLOURS.map((rgb) => `rgb(${rgb})`)})`;
