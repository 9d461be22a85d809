// The fields for targets, precisions and other options. Each holds a list of values, and several make a sweep.
import { byId, element } from "./elements.js";
import { Refusal } from "./uploads.js";

const PRECISION_ORDER = ["tf32", "fp32", "fp16", "bf16", "int8", "int8+fp16", "fp8", "int4", "fp4"];
const { targets, options: catalogue, start } = JSON.parse(byId("new-build").dataset.setup);
const usualTarget = targets.find((target) => target.online && target.builder === "tensorrt") ?? targets.find((target) => target.online) ?? targets[0];
const chosenTargets = new Set([start.target ?? usualTarget?.id].filter(Boolean));
const texts = new Map(); // by option, the text of each value
let precisions = new Set(["tf32"]);

const changed = () => byId("new-build").dispatchEvent(new Event("input"));
const anyTarget = (can) => targets.some((target) => chosenTargets.has(target.id) && can(target));
export const shortName = (name) => name.replace(/_bytes$/, "");

function toText(name, value) {
  if (catalogue[name].kind !== "size") return typeof value === "string" ? value : JSON.stringify(value);
  const power = [3, 2, 1, 0].find((each) => value % 1024 ** each === 0);
  return `${value / 1024 ** power}${"BKMG"[power]}`;
}

function fromText(name, text) {
  const { kind, example } = catalogue[name];
  if (["size", "string", "file"].includes(kind)) return text;
  try {
    return JSON.parse(text);
  } catch {
    const hint = example ? `Write it as ${example}.` : "Write a number.";
    throw new Refusal({ code: "invalid-options", message: `${name} cannot be ${text}.`, hint, evidence: [{ subject: name }] });
  }
}

export function setOptions(options) {
  if (options.precision) precisions = new Set([options.precision.join("+")]);
  for (const [name, value] of Object.entries(options)) if (name in catalogue) texts.set(name, [toText(name, value)]);
}

export function uploadedFiles() {
  return Object.fromEntries([...texts].filter(([name]) => catalogue[name].kind === "file").map(([name, [sha256]]) => [name, sha256]));
}

// By the name that the API takes, the values to try.
export function chosenValues() {
  const others = [...texts].map(([name, values]) => [shortName(name), [...new Set(values)].filter((text) => text.trim()).map((text) => fromText(name, text))]);
  return [["target", [...chosenTargets]], ["precision", [...precisions]], ...others].filter(([, values]) => values.length);
}

function choice(chosen, value, afterwards, ...label) {
  const box = element("input", { type: "checkbox", checked: chosen.has(value), value });
  box.addEventListener("input", () => {
    if (box.checked) chosen.add(value);
    else chosen.delete(value);
    afterwards?.();
  });
  return element("label", {}, box, element("span", {}, ...label));
}

function valueField(name, values, index) {
  const { kind, choices, example } = catalogue[name];
  if (kind === "file") return element("span", { className: "hint" }, `uploaded file ${values[index].slice(0, 12)}`);
  const isOffered = (value) => value === values[index] || value === catalogue[name].default || anyTarget((target) => target.values[name]?.includes(value) ?? true);
  const field = choices
    ? element("select", {}, ...choices.map(String).filter(isOffered).map((value) => element("option", {}, value)))
    : element("input", { placeholder: example, size: ["array", "object"].includes(kind) ? 36 : 12, spellcheck: false });
  field.value = values[index];
  field.ariaLabel = index ? `${shortName(name)}, value ${index + 1}` : shortName(name);
  field.addEventListener("input", () => (values[index] = field.value));
  return field;
}

function addValue(name) {
  const { choices, default: usual } = catalogue[name];
  const values = texts.get(name) ?? [];
  const unused = choices?.map(String).filter((value) => !values.includes(value));
  texts.set(name, [...values, unused?.find((value) => value !== String(usual)) ?? String(choices ? usual : "")]);
  drawOptions();
  [...byId(`option-${name}`).querySelectorAll("input, select")].at(-1).focus();
  changed();
}

function optionRow([name, values]) {
  const remove = () => {
    texts.delete(name);
    drawOptions();
    byId("option-to-add").focus();
    changed();
  };
  const button = (text, ariaLabel, onclick) => element("button", { type: "button", ariaLabel, onclick }, text);
  const line = element("div", { className: "option-values" }, element("code", {}, shortName(name)), ...values.map((_, index) => valueField(name, values, index)));
  if (catalogue[name].kind !== "file") line.append(button("+ value", `Sweep another value of ${shortName(name)}`, () => addValue(name)));
  line.append(button("Remove", `Remove ${shortName(name)}`, remove));
  const notes = element("div");
  notes.dataset.notes = shortName(name);
  return element("div", { className: "option-row", id: `option-${name}` }, line, element("div", { className: "hint" }, catalogue[name].help), notes);
}

// What is already chosen stays in sight even if the target lacks it, so that preflight can say so.
function drawOptions() {
  const isOffered = (label) => anyTarget((target) => label.split("+").every((name) => target.precisions.includes(name)));
  const labels = [...new Set([...PRECISION_ORDER, ...precisions])].filter((label) => precisions.has(label) || isOffered(label));
  byId("precisions").replaceChildren(...labels.map((label) => choice(precisions, label, null, label.toUpperCase())));
  byId("options").replaceChildren(...[...texts].map(optionRow));
  const addable = Object.keys(catalogue).filter((name) => catalogue[name].kind !== "file" && !texts.has(name) && anyTarget((target) => target.options.includes(name)));
  byId("option-to-add").replaceChildren(element("option", { value: "" }, "Another option…"), ...addable.sort().map((name) => element("option", { value: name }, shortName(name))));
}

export function drawChoices() {
  const state = (target) => element("span", { className: "hint" }, target.online ? ` · ${target.queued} queued` : " · no worker online");
  const boxes = targets.map((target) => choice(chosenTargets, target.id, drawOptions, target.title, state(target)));
  byId("targets").replaceChildren(...(boxes.length ? boxes : ["No worker has announced a builder yet."]));
  drawOptions();
}

byId("add-option").addEventListener("click", () => byId("option-to-add").value && addValue(byId("option-to-add").value));
