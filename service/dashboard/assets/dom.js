// Element factories. A string child always becomes a text node, never markup.

function createElementFactory(namespace) {
  return (tag, attributes = {}, ...children) => {
    const element = document.createElementNS(namespace, tag);
    for (const [name, value] of Object.entries(attributes)) {
      if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
      else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
    }
    return setChildren(element, children);
  };
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

/** Hyperscript: `h("a", { href, onclick }, "text", [child])`. Skips null, undefined and false. */
export const h = createElementFactory("http://www.w3.org/1999/xhtml");
export const svg = createElementFactory("http://www.w3.org/2000/svg");
export const math = createElementFactory("http://www.w3.org/1998/Math/MathML");

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isPresent));
  return element;
}

/** Like `setChildren`, but restores the keyboard focus and the tables' scroll offsets. */
export function updateChildren(container, content) {
  const focused = container.contains(document.activeElement) && document.activeElement;
  const offsets = [...container.querySelectorAll(".scroll")].map((area) => area.scrollLeft);
  setChildren(container, content);
  container.querySelectorAll(".scroll").forEach((area, index) => {
    if (offsets[index]) area.scrollLeft = offsets[index];
  });
  if (!focused || focused.isConnected) return;
  const getName = (element) => element.ariaLabel ?? element.href ?? element.textContent;
  const candidates = [...container.querySelectorAll(focused.localName)];
  const counterpart = candidates.find((element) => getName(element) === getName(focused));
  if (!counterpart) container.tabIndex = -1;
  (counterpart ?? container).focus({ preventScroll: true });
}

/** Tells the enclosing form that a script has changed one of its values. */
export const dispatchInput = (element) =>
  element.dispatchEvent(new Event("input", { bubbles: true }));

let lastId = 0;
export const createId = () => `id${++lastId}`;
