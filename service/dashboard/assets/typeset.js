// Converts LaTeX to native MathML. It supports only the commands that the formula printer emits.

import { math } from "./dom.js";

const TOKEN = /\\text\{(?:\\text[a-z]+\{\}|\\.|[^\\}])*\}|\\[a-zA-Z]+|\\.|\d+(?:\.\d+)?|\S/gsu;
const MAX_NAME_LENGTH = 20;
const ESCAPES = { textbackslash: "\\", textasciicircum: "^", textasciitilde: "~" };
const OPERATORS = { "+": "+", "-": "−", "=": "=", "\\cdot": "⋅" };
const GREEK_LETTERS = new Map(
  `alpha α beta β gamma γ delta δ epsilon ε zeta ζ eta η theta θ iota ι kappa κ lambda λ mu μ nu ν
  xi ξ pi π rho ρ sigma σ tau τ phi ϕ chi χ psi ψ omega ω Gamma Γ Delta Δ Theta Θ Lambda Λ Xi Ξ
  Sigma Σ Phi Φ Psi Ψ Omega Ω`
    .match(/\S+\s+\S/g)
    .map((pair) => pair.split(/\s+/)),
);

/** Returns one `<math>` for each top-level term, because browsers do not wrap inside one. */
export function typesetLatex(latex) {
  // Between words, a space would not read as a product.
  const replaceSpace = (token) => (token === "\\," && latex.includes("\\text{") ? "\\cdot" : token);
  const terms = [];
  for (const node of parseRow(latex.match(TOKEN).map(replaceSpace).reverse())) {
    const startsTerm = node.localName === "mo" && "+−".includes(node.textContent);
    const followsEquals = terms.at(-1)?.at(-1).textContent === "=";
    if (startsTerm && terms.length) node.setAttribute("form", followsEquals ? "prefix" : "infix");
    if (startsTerm || followsEquals || !terms.length) terms.push([]);
    terms.at(-1).push(node);
  }
  return terms.map((term) => math("math", { displaystyle: "true" }, term));
}

/** Replaces long names by x₁, x₂ and so on. Returns `[name, symbol]` pairs. */
export function abbreviateNames(element) {
  const usedLetters = [...element.querySelectorAll("mi")].map((node) => node.textContent);
  const letter = [..."xuvwξ"].find((candidate) => !usedLetters.includes(candidate)) ?? "□";
  const longNameNodes = [...element.querySelectorAll("mtext")].filter(
    (node) => node.textContent.length > MAX_NAME_LENGTH,
  );
  const names = [...new Set(longNameNodes.map((node) => node.textContent))];
  const createSymbol = (name) =>
    math("msub", {}, math("mi", {}, letter), math("mn", {}, names.indexOf(name) + 1));
  for (const node of longNameNodes) node.replaceWith(createSymbol(node.textContent));
  return names.map((name) => [name, math("math", {}, createSymbol(name))]);
}

const createThinSpace = () => math("mspace", { width: "0.22em" });

// A recursive-descent parser. `tokens` is a stack, with the next token last.

function parseRow(tokens) {
  const nodes = [];
  while (tokens.length && !["}", "\\right"].includes(tokens.at(-1))) {
    const script = { "^": "msup", _: "msub" }[tokens.at(-1)];
    if (script) tokens.pop();
    nodes.push(script ? math(script, {}, nodes.pop(), parseAtom(tokens)) : parseAtom(tokens));
  }
  tokens.pop();
  // After an opening fence, the browser would space a sign as a binary operator.
  if (nodes[0]?.localName === "mo") nodes[0].setAttribute("form", "prefix");
  return nodes;
}

function parseAtom(tokens) {
  const token = tokens.pop();
  switch (token) {
    case "{":
      return math("mrow", {}, parseRow(tokens));
    case "\\left":
      return math(
        "mrow",
        {},
        createFence(tokens.pop()),
        parseRow(tokens),
        createFence(tokens.pop()),
      );
    case "\\frac":
      return math("mfrac", {}, parseAtom(tokens), parseAtom(tokens));
    case "\\sqrt":
      return math("msqrt", {}, parseAtom(tokens));
    case "\\operatorname":
      return math("mi", {}, parseAtom(tokens).textContent);
    case "\\mathrm":
      return math("mtext", {}, parseAtom(tokens).textContent);
    case "\\,":
    case "\\:":
      return createThinSpace();
  }
  if (token in OPERATORS) return math("mo", {}, OPERATORS[token]);
  if (token.startsWith("\\text{")) return math("mtext", {}, unescapeText(token.slice(6, -1)));
  const name = token.replace(/^\\/, "");
  return math(/^\d/.test(name) ? "mn" : "mi", {}, GREEK_LETTERS.get(name) ?? name);
}

const createFence = (sign) => math("mo", { stretchy: "true", lspace: "0", rspace: "0" }, sign);

const unescapeText = (text) =>
  text.replace(/\\(text[a-z]+)\{\}|\\(.)/gs, (_, command, sign) => sign ?? ESCAPES[command]);
