// Form rows that follow a changing list of names, such as a task's states.

export const MAX_VISIBLE_ROWS = 64;

/** Keeps one `createRow(name)` for each name, so that a row's values survive `setNames`. */
export function createKeyedRows(createRow) {
  const rows = new Map();
  let currentNames = [];
  return {
    /** Returns whether the names changed. */
    setNames(names) {
      const hasChanged = JSON.stringify(names) !== JSON.stringify(currentNames);
      currentNames = names;
      for (const name of names) if (!rows.has(name)) rows.set(name, createRow(name));
      return hasChanged;
    },
    getEntries: () => currentNames.map((name) => [name, rows.get(name)]),
  };
}

/** Looks up a user's name, which may be that of an inherited property such as `constructor`. */
export const getOwn = (object, name) =>
  object && Object.hasOwn(object, name) ? object[name] : undefined;
