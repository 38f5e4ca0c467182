// Input controls. A composite control is `{ element, getValue }`.

import { createId, dispatchInput, h } from "../dom.js";
import { FIELDS } from "../fields.js";
import { createButton } from "./forms.js";

export function labelControl(label, control, help) {
  control.id = createId();
  control.dataset.label ??= label;
  const description = Boolean(help) && h("small", { id: createId() }, help);
  if (description) control.setAttribute("aria-describedby", description.id);
  return h("div", { class: "field" }, h("label", { for: control.id }, label), control, description);
}

export const createFieldGrid = (...fields) => h("div", { class: "fields" }, fields);

export const createFieldset = (legend, ...content) =>
  h("fieldset", {}, h("legend", {}, legend), content);

export const createNumberInput = (attributes) =>
  h("input", { type: "number", step: "any", ...attributes });

/** Returns undefined if blank, so that JSON omits the field and the server's default applies. */
export const readNumber = (input) => (input.value === "" ? undefined : input.valueAsNumber);

/** An option is a value or a `[value, text]` pair. */
export function createSelect(options, selectedValue, attributes = {}) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const createOption = ([value, text]) =>
    h("option", { value, selected: value === selectedValue }, text);
  return h("select", attributes, pairs.map(createOption));
}

/** Replaces the options by `names`. The selected one stays, so that the server can report it. */
export function setSelectOptions(select, names) {
  const { value } = select;
  const values = value && !names.includes(value) ? [...names, value] : names;
  if (JSON.stringify(values) === JSON.stringify([...select.options].map((option) => option.value)))
    return;
  select.replaceChildren(...createSelect(values, value).options);
}

export function createCheckbox(label, checked) {
  const input = h("input", { type: "checkbox", checked });
  const element = h("label", { class: "check" }, input, h("span", {}, label));
  return { input, element, getValue: () => input.checked };
}

/** A radio group styled as one control. `options` maps each value to its text. */
export function createSegmentedControl(label, options, selectedValue, onChange) {
  const name = createId();
  const createOption = ([value, text]) =>
    h(
      "label",
      {},
      h("input", { type: "radio", name, value, checked: value === selectedValue }),
      text,
    );
  const oninput = (event) => onChange(event.target.value);
  const attributes = { class: "segments", role: "radiogroup", "aria-label": label, oninput };
  return h("div", attributes, Object.entries(options).map(createOption));
}

/** A checkbox for each name. `setHidden` removes the names that have another role. */
export function createCheckboxGroup({ label, help }, names, isChecked) {
  const checkboxes = new Map(names.map((name) => [name, createCheckbox(name, isChecked(name))]));
  function checkAll(checked) {
    for (const { input } of checkboxes.values()) input.checked = checked;
    dispatchInput(element);
  }
  const shortcuts = names.length > 4 && [
    createButton("All", () => checkAll(true), { class: "quiet" }),
    createButton("None", () => checkAll(false), { class: "quiet" }),
  ];
  const element = createFieldset(
    [label, help && h("small", {}, help), shortcuts],
    h(
      "div",
      { class: "choices" },
      [...checkboxes.values()].map((checkbox) => checkbox.element),
    ),
  );
  const listVisible = (checked) =>
    names.filter((name) => {
      const checkbox = checkboxes.get(name);
      return checkbox.input.checked === checked && !checkbox.element.hidden;
    });
  function setHidden(hiddenNames) {
    const hidden = new Set(hiddenNames);
    checkboxes.forEach((checkbox, name) => (checkbox.element.hidden = hidden.has(name)));
  }
  return {
    element,
    setHidden,
    getValue: () => listVisible(true),
    getUnchecked: () => listVisible(false),
  };
}

export const CODE_ATTRIBUTES = { class: "expression", spellcheck: "false", autocapitalize: "off" };

/** Returns the trimmed, non-empty parts, or undefined if there are none. */
function splitText(text, separator) {
  const parts = text
    .split(separator)
    .map((part) => part.trim())
    .filter(Boolean);
  return parts.length ? parts : undefined;
}

const INTEGER_LIST = {
  pattern: String.raw`\s*\d+([,\s]+\d+)*\s*`,
  title: "Whole numbers, such as 2, 4, 8",
};

/**
 * Creates the control that `FIELDS[path]` describes. `overrides` may supply `options`, such as an
 * array of column names. A blank control has the value undefined.
 */
export function createField(path, initialValue, overrides = {}) {
  const definition = { ...FIELDS[path], ...overrides };
  const { label, help, type, options, placeholder, required, isCode, parse } = definition;
  if (type === "boolean") return createCheckbox(label, initialValue);
  const value = [initialValue ?? ""].flat().join(type === "lines" ? "\n" : ", ");
  const attributes = { name: path, required, ...(isCode && CODE_ATTRIBUTES) };
  let input;
  let getValue = () => input.value || undefined;
  if (options) {
    const pairs = Array.isArray(options)
      ? options.map((name) => [name, name])
      : Object.entries(options);
    if (value && !pairs.some(([option]) => option === value)) pairs.push([value, value]);
    input = createSelect(placeholder ? [["", placeholder], ...pairs] : pairs, value, attributes);
  } else if (type === "text") {
    input = h("input", { ...attributes, value, placeholder });
    getValue = () => input.value.trim() || undefined;
  } else if (type === "names") {
    input = h("input", { ...attributes, value, placeholder });
    getValue = () => splitText(input.value, ",");
  } else if (type === "lines") {
    input = h("textarea", { ...attributes, rows: 3, placeholder }, value);
    getValue = () => splitText(input.value, "\n");
  } else if (type === "timestamp") {
    input = h("input", { ...attributes, type: "datetime-local", step: "any", value });
  } else if (type === "integers") {
    input = h("input", { ...attributes, ...INTEGER_LIST, value, placeholder });
    getValue = () => input.value.match(/\d+/g)?.map(Number);
  } else {
    input = createNumberInput({
      ...attributes,
      value,
      placeholder,
      step: type === "integer" ? 1 : "any",
    });
    getValue = () => readNumber(input);
  }
  function getParsedValue() {
    const current = getValue();
    return parse && current !== undefined ? parse(current) : current;
  }
  return { input, getValue: getParsedValue, element: labelControl(label, input, help) };
}

/** Creates the fields `${prefix}${name}`. `getValue` returns them as one object, by name. */
export function createFields(prefix, names, initialValues, overrides = {}) {
  const entries = names.map((name) => [
    name,
    createField(prefix + name, initialValues?.[name], overrides[name]),
  ]);
  return {
    fields: Object.fromEntries(entries),
    elements: entries.map(([, field]) => field.element),
    getValue: () => Object.fromEntries(entries.map(([name, field]) => [name, field.getValue()])),
  };
}
