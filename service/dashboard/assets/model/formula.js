// A closed-form model's equations, typeset, with their certainty and their text to copy.

import { createCopyButton } from "../components/forms.js";
import {
  createCard,
  createDisclosure,
  createHint,
  createScrollArea,
} from "../components/layout.js";
import { h } from "../dom.js";
import { abbreviateNames, typesetLatex } from "../typeset.js";
import { renderCertainty } from "./certainty.js";

const MAX_TYPESET_EQUATIONS = 24;

/** Returns math-mode LaTeX. Several equations need the `gathered` environment of amsmath. */
function joinLatex(equations) {
  if (equations.length === 1) return equations[0];
  return `\\begin{gathered}\n${equations.join(" \\\\\n")}\n\\end{gathered}`;
}

/** `texts` maps each output to the right-hand side of its equation. */
export const formatEquations = ({ time }, texts) =>
  Object.entries(texts)
    .map(([name, text]) => `${time ? `d(${name})/d(${time})` : name} = ${text}`)
    .join("\n");

export function createFormulaCard({ task }, formula) {
  const { expressions, symbols } = formula;
  const fullText = formatEquations(task, expressions);
  const equations = Object.values(formula.latex_equations);
  const typesetEquations = createScrollArea(
    "Equations",
    equations
      .slice(0, MAX_TYPESET_EQUATIONS)
      .map((latex) => h("div", { class: "equation" }, typesetLatex(latex))),
  );
  const legend = abbreviateNames(typesetEquations).map(([name, symbol]) =>
    h("li", {}, symbol, " ", name),
  );
  const renamedSymbols = Object.entries(symbols).filter(([symbol, column]) => symbol !== column);
  const units = Object.entries(formula.units)
    .filter(([, unit]) => unit !== "1")
    .map(([name, unit]) => `${name} in ${unit}`);
  return createCard(
    "Formula",
    [
      createCopyButton("Copy as text", () => fullText),
      createCopyButton("Copy LaTeX", () => joinLatex(equations)),
    ],
    typesetEquations,
    legend.length > 0 && h("ul", { class: "symbols", "aria-label": "Symbols" }, legend),
    equations.length > MAX_TYPESET_EQUATIONS &&
      createHint(`The first ${MAX_TYPESET_EQUATIONS} of ${equations.length}.`),
    units.length > 0 && createHint(`Units: ${units.join(" · ")}`),
    renderCertainty(formula),
    createDisclosure(
      "Full precision",
      false,
      h("pre", { tabindex: 0 }, fullText),
      renamedSymbols.length > 0 &&
        createHint(renamedSymbols.map(([symbol, column]) => `${symbol} is “${column}”. `)),
    ),
  );
}
