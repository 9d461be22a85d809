// The fields for the options `profiles` and `dims`.
import { byId, element } from "./elements.js";

const BOUNDS = { min: "Smallest", opt: "Tuned for", max: "Largest" };
let inputs = [];
let profiles = []; // for each, the text of each bound by input name
let dims = new Map();

const isFixed = (size) => typeof size === "number";
const isDynamic = (input) => !input.shape?.every(isFixed);
const mayHoldShape = (input) => /^INT(32|64)$/.test(input.type) && input.shape?.length <= 1;
const shapeText = (shape) => shape.join("x") || "scalar";

export function setInputs(modelInputs) {
  inputs = modelInputs;
}

export function setShapes(options) {
  const texts = (range) => Object.fromEntries(Object.keys(BOUNDS).map((bound) => [bound, shapeText(range[bound])]));
  if (options.profiles) profiles = options.profiles.map((profile) => new Map(Object.entries(profile).map(([name, range]) => [name, texts(range)])));
  if (options.dims) dims = new Map(Object.entries(options.dims).map(([axis, { min, opt, max }]) => [axis, `${min}:${opt}:${max}`]));
}

export function shapeOptions() {
  const given = (entries) => Object.fromEntries([...entries].filter(([, value]) => Object.keys(value).length));
  return { profiles: profiles.map(given).filter((profile) => Object.keys(profile).length), dims: given(dims) };
}

// A dynamic axis starts as "?", never as a guess. A field left like that counts as empty.
function boundField(input, range, bound) {
  const blank = isDynamic(input) && input.shape ? shapeText(input.shape.map((size) => (isFixed(size) ? size : "?"))) : "";
  const field = element("input", { value: range[bound] ?? blank, spellcheck: false, ariaLabel: `${BOUNDS[bound]} shape of ${input.name}` });
  const selectGap = () => field.value.includes("?") && field.setSelectionRange(field.value.indexOf("?"), field.value.indexOf("?") + 1);
  field.addEventListener("focus", selectGap);
  field.addEventListener("click", () => field.value === blank && selectGap());
  field.addEventListener("paste", (event) => event.clipboardData.getData("text").includes("x") && field.select());
  field.addEventListener("input", () => {
    if (["", blank].includes(field.value.trim())) delete range[bound];
    else range[bound] = field.value;
  });
  return element("label", { className: "stacked" }, BOUNDS[bound], field);
}

function inputRow(input, profile) {
  const shape = input.shape ? input.shape.map((size) => size ?? "?").join(" × ") || "scalar" : "of unknown shape";
  const row = element("div", { className: "input-row" }, element("code", {}, input.name), " ", element("span", { className: "hint" }, `${input.type} ${shape}`));
  if (isDynamic(input) || mayHoldShape(input) || profile.has(input.name)) {
    if (!profile.has(input.name)) profile.set(input.name, {});
    if (!isDynamic(input) && mayHoldShape(input)) row.lastChild.append("; if it sets a shape, give its values");
    row.append(element("div", { className: "field-grid" }, ...Object.keys(BOUNDS).map((bound) => boundField(input, profile.get(input.name), bound))));
  }
  const notes = element("div");
  notes.dataset.notes = input.name;
  row.append(notes);
  return row;
}

function axisField(axis) {
  const field = element("input", { value: dims.get(axis) ?? "", placeholder: "min:opt:max" });
  field.addEventListener("input", () => dims.set(axis, field.value.trim()));
  return element("label", { className: "stacked" }, axis, field);
}

export function drawShapes() {
  if (!profiles.length) profiles.push(new Map());
  const parts = profiles.flatMap((profile, index) => {
    const others = [...profile].filter(([name, range]) => Object.keys(range).length && !inputs.some((input) => input.name === name));
    const rows = [...inputs, ...others.map(([name]) => ({ name, type: "Tensor", shape: null }))].map((input) => inputRow(input, profile));
    return profiles.length > 1 ? [element("h3", {}, `Profile ${index}`), ...rows] : rows;
  });
  const axes = new Set([...inputs.flatMap((input) => input.shape ?? []).filter((size) => typeof size === "string"), ...dims.keys()]);
  if (axes.size) {
    const fields = element("div", { className: "field-grid" }, ...[...axes].map(axisField));
    parts.push(element("div", { className: "input-row" }, "Or give a range by axis name, for every input that has it", fields));
  }
  if (inputs.some(isDynamic)) {
    const onclick = () => {
      profiles.push(new Map());
      drawShapes();
    };
    parts.push(element("p", { className: "add-option" }, element("button", { type: "button", onclick }, "Add a profile")));
  }
  byId("shapes").replaceChildren(...parts);
  byId("inputs-card").hidden = !parts.length;
}
