// Rewrites the server's messages, which name API fields, in terms of the forms' labels.

import { FIELDS, READ_FIELDS } from "./fields.js";

const USER_TEXT = /(?<!\w)'(?:[^'\\]|\\.)*'(?!\w)/;
const QUOTED_FIELD = /"(?<quotedName>[a-z_.]+)"/;
const READ_OPTION = new RegExp(
  `\\b(?<option>${Object.keys(READ_FIELDS).join("|")})(?:=(?<value>[^\\s,;]*[^\\s,;.])?)?`,
);
const TYPE_OPTION = /\btypes=(?<column>.+?):(?<type>number|category|datetime|text)\b/;
const REFERENCE = new RegExp(
  [USER_TEXT, QUOTED_FIELD, TYPE_OPTION, READ_OPTION].map((pattern) => pattern.source).join("|"),
  "gs",
);

/** Accepts a full path such as `split.test`, or its last segment. */
const findField = (name) =>
  Object.entries(FIELDS).findLast(([path]) => path === name || path.endsWith(`.${name}`))?.[1];

/** Turns `"max_seconds"` into “Max seconds”, and `short_rows=pad` into “Short rows: Pad…”. */
export function relabelMessage(message) {
  const relabeled = message.replace(REFERENCE, (text, ...rest) => {
    const { quotedName, option, value, column, type } = rest.at(-1);
    if (column) return `“${FIELDS.types.label}: ${column} as ${type}”`;
    if (quotedName) return findField(quotedName) ? `“${findField(quotedName).label}”` : text;
    // Without an equals sign or an underscore, an option's name is an ordinary word.
    if (!option || !/[=_]/.test(text)) return text;
    const { label, options = {} } = READ_FIELDS[option];
    // An upper-case value, as in `sheet=NAME`, is a placeholder.
    if (!value || /^(N|NAME)$/.test(value)) return `“${label}”`;
    return `“${label}: ${Object.hasOwn(options, value) ? options[value] : value}”`;
  });
  return relabeled.replace(/\b[Gg]ive(?= “)/g, (verb) => (verb === "Give" ? "Set" : "set"));
}

/** Returns the input in `form` whose name is `path`, or else the nearest ancestor of `path`. */
export function findInput(form, path) {
  const matches = [...form.elements].filter(
    ({ name }) => name && `${path}.`.startsWith(`${name}.`),
  );
  return matches.toSorted((a, b) => b.name.length - a.name.length)[0];
}

/** Describes an error, naming each invalid field by its label in `form`, if that is given. */
export function describeError(error, form) {
  if (!error.fieldErrors?.length) return relabelMessage(error.message);
  const describeFieldError = ({ path, detail }) => {
    const input = form && findInput(form, path);
    const label = input?.dataset.label ?? findField(path)?.label ?? path;
    return `${label}: ${relabelMessage(detail)}`;
  };
  return error.fieldErrors.map(describeFieldError).join(" ");
}
