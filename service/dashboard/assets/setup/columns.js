// Helpers that the task editors share.

import { h } from "../dom.js";

export const getColumnNames = (columns, ...types) =>
  columns
    .filter((column) => !types.length || types.includes(column.type))
    .map((column) => column.name);

export const createWideGrid = (...fields) => h("div", { class: "fields wide" }, fields);
